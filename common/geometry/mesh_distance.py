"""The signed distance to a mesh that need not be closed, and the paint of its nearest point."""

import numpy as np

from common.geometry.mesh_sides import back_faces, components, corners_of, edges_of, oriented
from common.geometry.surfaces import Mesh, areas, paint, sample_surface


def _soup(triangles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return triangles.reshape(-1, 3), np.arange(3 * len(triangles)).reshape(-1, 3)


def winding_number(triangles: np.ndarray, points: np.ndarray) -> np.ndarray:
    """How many times the triangles wrap each point, whichever way they face: 0 outside a closed mesh, 1 inside."""
    import point_cloud_utils as pcu

    if not len(triangles) or not len(points):
        return np.zeros(len(points))
    return np.abs(pcu.triangle_soup_fast_winding_number(*_soup(triangles), np.ascontiguousarray(points)))


def winding_beside(solid: np.ndarray, points: np.ndarray, triangles: np.ndarray, step: float) -> np.ndarray:
    """The winding numbers [2, P] of `solid`, a step behind and before points that lie on `triangles` [P, 3, 3]."""
    normals = np.cross(*(triangles[:, 1:] - triangles[:, :1]).swapaxes(0, 1)) / (2 * areas(triangles)[:, None])
    return winding_number(solid, np.concatenate([points - step * normals, points + step * normals])).reshape(2, -1)


def solid_faces(triangles: np.ndarray) -> np.ndarray:
    """Which faces belong to a connected part that encloses something, with small holes at most. The rest are sheets."""
    corners = corners_of(triangles)
    (edge, way), encloses = edges_of(corners), np.zeros(len(triangles))
    part = components(corners, np.roll(corners, 1, 1), corners.max() + 1)[corners[:, 0]]
    is_open = np.isin(part, part[np.bincount(edge.ravel(), way.ravel())[edge].any(1)])
    for group in (is_open, ~is_open):  # apart, since a sheet adds up to 1/2 to the winding around it
        sides = winding_beside(triangles[group], triangles[group].mean(1), triangles[group], 1e-5)
        encloses[group] = (sides.max(0) > 0.5) & (np.abs(sides - sides.round()).max(0) < 0.1)
    return (np.bincount(part, (encloses - 0.5) * areas(triangles)) > 0)[part]


class MeshDistance:
    """Called on points [P, 3], gives the signed distance (positive inside) and the paint, as [P, 6].

    A sheet has no inside until `thicken` gives it one.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.faces = mesh, np.flatnonzero(areas(mesh.triangles) > 1e-14)
        self.faces = self.faces[~back_faces(mesh.triangles[self.faces])]
        self.triangles = mesh.triangles[self.faces]
        self.is_solid = solid_faces(turned := oriented(self.triangles))
        self.solid, self.padding = turned[self.is_solid], np.zeros(len(self.faces))

    def thicken(self, least: float) -> None:
        """Pad thin walls on both sides to about this thickness, and sheets to a little more."""
        depths, inside = least * np.array([1, 3, 5, 7]) / 8, np.zeros(len(self.faces))
        for depth in depths:
            inside[self.is_solid] += winding_beside(self.solid, self.solid.mean(1), self.solid, depth).max(0) > 0.5
        self.padding = least / 2 * np.where(self.is_solid, 1 - inside / len(depths), 1.25)

    def visible_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Points [count, 3] on the surface, but not where one part lies buried in another."""
        found = np.zeros((0, 3))
        for _ in range(20):
            points, faces = sample_surface(self.triangles, count, rng)
            is_visible = winding_beside(self.solid, points, self.triangles[faces], 1e-3).min(0) < 0.5
            if len(found := np.concatenate([found, points[is_visible]])) >= count:
                break
        return np.concatenate([found, points])[:count]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Only the sign comes from the winding number: the library's signed distance is wrong on open meshes."""
        import point_cloud_utils as pcu

        points = np.ascontiguousarray(points, np.float64)
        distance, face, barycentric = pcu.closest_points_on_mesh(points, *_soup(self.triangles))
        signed = np.where(winding_number(self.solid, points) > 0.5, distance, -distance) + self.padding[face]
        barycentric = np.nan_to_num(barycentric, nan=1 / 3).reshape(-1, 3)  # the library squeezes its results
        return np.column_stack([signed, paint(self.mesh, self.faces[face.reshape(-1)], barycentric)])
