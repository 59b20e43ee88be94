"""One reader for each file format. `docs/files.md` describes the formats and their limits."""
