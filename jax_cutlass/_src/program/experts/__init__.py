"""The rewrites of the gathers, the scatters and the sorts around ragged products."""
