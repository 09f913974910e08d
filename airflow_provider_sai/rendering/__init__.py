"""Render a task's templates and row inputs."""
