"""What a model will take on a device, told without torch from the headers of its files."""
