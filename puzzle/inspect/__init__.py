"""Looking into nets and their results. Each part has a public face of the same name in `puzzle`."""
