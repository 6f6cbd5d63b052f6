"""The bundled mesh configs."""
