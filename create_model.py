from batching.cli.create_model import main

if __name__ == "__main__":
    main()
