"""`--gpu-report`: whether the tuned path is right on a GPU, and how fast it is."""
