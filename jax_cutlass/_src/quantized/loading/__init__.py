"""Reads Hugging Face folders. Each quantisation scheme has a module that finds its weights."""
