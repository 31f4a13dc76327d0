"""Chooses the mesh, and where to cut. Every choice is right, so this decides only the speed."""
