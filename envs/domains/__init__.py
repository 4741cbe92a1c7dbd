"""The environments of both papers, and their optimal returns."""
