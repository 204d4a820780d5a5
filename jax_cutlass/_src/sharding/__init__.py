"""Deals a product out to devices, each of which runs a kernel on its own share."""
