"""A model as transformers saves it: a folder of JSON and safetensors files."""
