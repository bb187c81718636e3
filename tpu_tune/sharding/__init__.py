"""Device meshes, and layouts that place variables on them."""
