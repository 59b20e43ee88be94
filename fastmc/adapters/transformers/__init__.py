"""The adapters for whole Transformer layers and stacks, from torch and from Hugging Face."""
