"""Mend the sides of a mesh's faces, so that its winding number tells inside from outside."""

import numpy as np

from common.geometry.surfaces import areas


def corners_of(triangles: np.ndarray) -> np.ndarray:
    """Vertex numbers [F, 3]. Corners in one place are one vertex."""
    return np.unique(triangles.reshape(-1, 3).round(6), axis=0, return_inverse=True)[1].reshape(-1, 3)


def components(starts: np.ndarray, ends: np.ndarray, count: int) -> np.ndarray:
    """A label for each of `count` nodes, the same for those that links join."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(starts.size), (starts.ravel(), ends.ravel())), (count, count))
    return connected_components(links, directed=False)[1]


def edges_of(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Edge numbers [F, 3], and the way (1 or -1) in which each face runs along them."""
    others = np.roll(corners, 1, 1)
    edges = np.unique(np.minimum(corners, others) * corners.size + np.maximum(corners, others), return_inverse=True)[1]
    return edges.reshape(-1, 3), np.sign(others - corners)


def back_faces(triangles: np.ndarray) -> np.ndarray:
    """Which faces are the backs of a two-sided patch or part, and would cancel their fronts.

    The wall between two touching solids is two-sided too, but there the cancelling is right.
    """
    corners = corners_of(triangles)
    (edge, way), place = edges_of(corners), np.unique(np.sort(corners, 1), axis=0, return_inverse=True)[1].ravel()
    is_paired = ((np.bincount(place) == 2) & (np.bincount(place, way.sum(1)) == 0))[place]
    part = components(corners, np.roll(corners, 1, 1), corners.max() + 1)[corners[:, 0]]
    is_back = (np.bincount(part, ~is_paired) == 0)[part] & (way.sum(1) < 0)
    surplus, paired = np.bincount(edge.ravel(), way.ravel()), np.flatnonzero(is_paired)
    while len(rim := paired[(surplus[edge[paired]] * way[paired]).sum(1) > 0]):  # from a patch's rim inwards
        is_back[rim] = True
        np.subtract.at(surplus, edge[rim], way[rim])
        paired = paired[~np.isin(place[paired], place[rim])]
    return is_back


def oriented(triangles: np.ndarray) -> np.ndarray:
    """The same faces, with each turned to agree with most of the surface that it belongs to."""
    (edge, way), count = map(np.ravel, edges_of(corners_of(triangles))), len(triangles)
    shared = np.flatnonzero(np.bincount(edge)[edge] == 2)
    first, second = shared[np.argsort(edge[shared])].reshape(-1, 2).T
    sides = np.array([[0], [count]])  # node f is a face as it stands, and node count + f is that face turned
    partner = np.where(way[first] == way[second], count - sides, sides)
    standing, turned = components(first // 3 + sides, second // 3 + partner, 2 * count).reshape(2, count)
    votes = np.bincount(standing, areas(triangles), 2 * count)
    loses = (votes[turned] > votes[standing]) | ((votes[turned] == votes[standing]) & (turned < standing))
    return np.where(loses[:, None, None], triangles[:, ::-1], triangles)
