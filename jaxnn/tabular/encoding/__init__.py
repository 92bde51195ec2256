"""The encoding of parsed columns as network inputs."""
