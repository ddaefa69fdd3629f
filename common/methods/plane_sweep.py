"""What some posed images show at trial depths along other cameras' rays (Collins 1996, "A space-sweep approach").

At a surface's true depth the images agree. Each trial point is summed up under three weightings of the images, from
equal to strongly in favour of those that look along the ray, as these are the least likely to be occluded.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from common.geometry import cameras
from common.geometry.cameras import Cameras

WEIGHTINGS = 3
FEATURES = 5 * WEIGHTINGS + 2


def look_up(images: Tensor, views: Cameras, origins: Tensor, directions: Tensor, depths: Tensor) -> Tensor:
    """Images [B, V, H, W, C] at depths [D] along rays [B, P, 3], as [B, V, C, P, D]. What a view cannot see is 0."""
    B, V = images.shape[:2]
    to_image = cameras.projection(views)[..., :3, :]
    start = (F.pad(origins, (0, 1), value=1)[:, None] @ to_image.mT).float()
    stride = (directions[:, None] @ to_image[..., :3].mT).float()
    x, y, z = (torch.addcmul(start[..., i, None], stride[..., i, None], depths) for i in range(3))  # [B, V, P, D]
    scale = torch.where(z > 0, 2 / z, torch.inf)
    grid = torch.stack([x * scale, y * scale], -1).nan_to_num_(2, 2, 2)  # behind a camera is outside its image
    seen = F.grid_sample(images.flatten(0, 1).permute(0, 3, 1, 2), grid.flatten(0, 1), align_corners=False)
    return seen.unflatten(0, (B, V))


def view_weights(views: Cameras, origins: Tensor, directions: Tensor, depth: Tensor) -> Tensor:
    """[B, Q, WEIGHTINGS, V]: in proportion to the powers 0, -2 and -6 of the angle between a view and a ray."""
    sight = F.normalize((origins + depth * directions)[:, :, None] - cameras.positions(views)[:, None], dim=-1)
    closeness = -(1.001 - (sight * directions[:, :, None]).sum(-1)).log().float()
    return torch.stack([power * closeness for power in (0, 1, 3)], -2).softmax(-1)


@torch.no_grad()
def sweep(colours: Tensor, inputs: Cameras, targets: Cameras, corners: Tensor, size: int, depths: Tensor) -> Tensor:
    """Features [B, V, N, S, D, FEATURES] of depths [D] at the S pixels of each patch with `corners` [B, V, N, 2].

    `colours` [B, V, H, W, 3] should be centred on 0. The features are each weighting's mean colour, then the logarithms
    of their variances and mean squares, the share of the inputs that see the point, and the least square of any.
    """
    pixels = corners[..., None, :] + cameras.shared_grid(size, size, 1, corners.device)
    B, V, N, S, _ = pixels.shape
    with torch.autocast(colours.device.type, enabled=False):
        directions = cameras.ray_directions(targets, pixels.flatten(2, 3)).view(B, V * N, S, 3)
        origins = cameras.positions(targets).repeat_interleave(N, 1)
        weights = view_weights(inputs, origins, F.normalize(directions.mean(2), dim=-1), depths.median())
        rays = origins.repeat_interleave(S, 1), directions.flatten(1, 2)
        seen = look_up(F.pad(colours, (0, 1), value=1), inputs, *rays, depths)
        seen = seen.view(B, -1, 4, V * N, S * len(depths)).permute(0, 3, 1, 2, 4)  # [B, Q, inputs, 4, S D]
        squares = seen[..., :3, :].square().sum(-2, keepdim=True)
        moments = (weights @ torch.cat([seen, squares], -2).flatten(-2)).unflatten(-1, (5, -1))
        total, coverage, total_square = moments.split([3, 1, 1], -2)
        means = total / (coverage + 1e-3)
        mean_squares = (total_square / (coverage + 1e-3))[..., 0, :]
        variances = (mean_squares - means.square().sum(-2)).relu()
        least = (squares + 10 * (1 - seen[..., 3:, :])).amin(2)  # small if any view sees a plain background here
        logarithms = torch.cat([variances, mean_squares, least], -2).add_(0.01).log_()
        logarithms.mul_(0.5).add_(1)  # to a scale of about -1 to 2
        features = torch.cat([x.movedim(2, 0) for x in (means.flatten(2, 3), logarithms, coverage[:, :, 0])])
    return features.view(FEATURES, B, V, N, S, -1).movedim(0, -1)  # elementwise work is fastest with features first
