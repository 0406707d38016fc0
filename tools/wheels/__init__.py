"""Cross-builds the platform wheels with zig."""
