"""Generic infrastructure for every package. Its only import from the project is `envs.errors`."""
