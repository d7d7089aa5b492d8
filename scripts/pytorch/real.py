"""Runs `gradzoo parity` at full width, on cases that are too large to keep.

`vae` has the published weights of stabilityai/sd-vae-ft-mse, which it downloads. `wide` is a UNet with two levels of
Stable Diffusion's real widths, 320 and 640, which reach the kernels that the tiny fixtures do not.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import case
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel


def vae(folder: Path) -> None:
    model = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    model.save_pretrained(folder / "vae")
    image = torch.nn.functional.interpolate(torch.rand(1, 3, 6, 8) * 2 - 1, (96, 136), mode="bicubic").clamp(-1, 1)
    with torch.no_grad():
        posterior = model.double().encode(image.double()).latent_dist
        latent = posterior.mean.float().contiguous()
        decoded = model.decode(latent.double()).sample
    outputs = {"output.mean": posterior.mean, "output.logvar": posterior.logvar, "output.decoded": decoded}
    case.write(folder, "vae", {"vae": "vae"}, {"image": image, "latent": latent}, outputs)


def wide(folder: Path) -> None:
    model = UNet2DConditionModel(
        block_out_channels=(320, 640), layers_per_block=1, cross_attention_dim=768, use_linear_projection=True,
        down_block_types=("CrossAttnDownBlock2D",) * 2, up_block_types=("CrossAttnUpBlock2D",) * 2,
    )  # fmt: skip
    model.save_pretrained(folder / "unet")
    sample, target, context = torch.randn(1, 4, 22, 26), torch.randn(1, 4, 22, 26), torch.randn(1, 77, 768)
    timestep = torch.tensor([37])
    output = model.double()(sample.double(), timestep, context.double()).sample
    inputs = {"sample": sample, "target": target, "encoder_hidden_states": context, "timestep": timestep}
    case.write(folder, "sd21", {"unet": "unet"}, inputs, case.step({"unet": model}, output, target))


def main() -> None:
    torch.manual_seed(0)
    statuses = []
    for make in [vae, wide]:
        with tempfile.TemporaryDirectory() as root:
            folder = Path(root, make.__name__)
            make(folder)
            statuses.append(subprocess.run(["target/debug/gradzoo", "parity", folder]).returncode)
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
