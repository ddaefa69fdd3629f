"""The small loose parts that marching cubes leaves around a surface."""

import numpy as np


def without_specks(vertex_count: int, faces: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the vertices that stay, and their faces. A speck has under `share` of the largest part's faces."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = faces[:, :2].flatten(), faces[:, 1:].flatten()
    _, parts = connected_components(coo_array((np.ones(len(edges[0])), edges), (vertex_count,) * 2), directed=False)
    part_of_face = parts[faces[:, 0]]
    sizes = np.bincount(part_of_face)
    kept, faces = np.unique(faces[sizes[part_of_face] >= share * sizes.max()], return_inverse=True)
    return kept, faces.reshape(-1, 3)
