"""ConvNet, ResNet-12 and FEAT's attention, with the weight names of the published checkpoints."""

from __future__ import annotations

from itertools import pairwise
from typing import Literal

from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import drop_block2d

Arch = Literal["convnet", "resnet12"]
_SLOPE = 0.1
_DROP = 0.1


class ConvNet(nn.Module):
    """The four-layer convolutional encoder of the few-shot literature (Conv-4)."""

    width = 64

    def __init__(self) -> None:
        super().__init__()
        # Pooling before the ReLU gives the same result, and leaves it a quarter of the work.
        stages = [
            (nn.Conv2d(n, 64, 3, padding=1), nn.BatchNorm2d(64), nn.MaxPool2d(2), nn.ReLU())
            for n in (3, 64, 64, 64)
        ]
        self.encoder = nn.Sequential(*(nn.Sequential(*stage) for stage in stages))

    def forward(self, pixels: Tensor) -> Tensor:
        """Map normalised pixels of (batch, 3, side, side) to features of (batch, 64)."""
        maps = self.encoder(pixels)
        return functional.max_pool2d(maps, maps.shape[2:]).flatten(1)


class _Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3 = (
            nn.Conv2d(n, after, 3, padding=1, bias=False) for n in (before, after, after)
        )
        self.bn1, self.bn2, self.bn3 = (nn.BatchNorm2d(after) for _ in range(3))
        shortcut = nn.Conv2d(before, after, 1, bias=False)
        self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(after))
        for conv in (self.conv1, self.conv2, self.conv3, shortcut):
            nn.init.kaiming_normal_(conv.weight, mode="fan_out")

    def forward(self, maps: Tensor) -> Tensor:
        """Map (batch, before, height, width) to (batch, after, height / 2, width / 2)."""
        inner = functional.leaky_relu(self.bn1(self.conv1(maps)), _SLOPE)
        inner = functional.leaky_relu(self.bn2(self.conv2(inner)), _SLOPE)
        summed = self.bn3(self.conv3(inner)) + self.downsample(maps)
        return functional.leaky_relu(functional.max_pool2d(summed, 2), _SLOPE)


class ResNet12(nn.Module):
    """The ResNet-12 encoder of the few-shot literature, with dropout and DropBlock in training."""

    width = 640

    def __init__(self) -> None:
        super().__init__()
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_Residual(*widths)) for widths in pairwise((3, 64, 160, 320, 640))
        )
        self.steps = 0
        """The number of training steps so far. DropBlock's rate rises over the first 40,000."""

    def forward(self, maps: Tensor) -> Tensor:
        """Map normalised pixels of (batch, 3, side, side) to features of (batch, 640)."""
        for depth, layer in enumerate((self.layer1, self.layer2, self.layer3, self.layer4)):
            maps = layer(maps)
            if self.training and depth < 2:
                maps = functional.dropout(maps, _DROP)
            elif self.training:
                maps = drop_block2d(maps, _DROP * min(self.steps / 40_000, 1), block_size=5)
        return maps.mean((2, 3))


NETWORKS: dict[Arch, type[ConvNet | ResNet12]] = {"convnet": ConvNet, "resnet12": ResNet12}


class SetAttention(nn.Module):
    """FEAT's self-attention layer, for training. A bundle runs it through `fewshot.heads.feat`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.w_qs, self.w_ks, self.w_vs = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.fc = nn.Linear(width, width)
        self.layer_norm = nn.LayerNorm(width)
        for layer in (self.w_qs, self.w_ks, self.w_vs, self.fc):
            nn.init.xavier_normal_(layer.weight)

    def forward(self, sets: Tensor) -> Tensor:
        """Adapt each member to its set. Input and output are (sets, members, width)."""
        mixed = functional.scaled_dot_product_attention(
            self.w_qs(sets), self.w_ks(sets), self.w_vs(sets), dropout_p=0.1 * self.training
        )
        return self.layer_norm(sets + functional.dropout(self.fc(mixed), 0.5, self.training))
