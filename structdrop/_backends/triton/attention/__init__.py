"""Flash-style attention on tensor cores, which reads the packed mask."""
