"""A frozen model, from the Hugging Face hub or a folder, that turns sentences or pictures into vectors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image

from common.core.errors import UserError, require
from common.data.prepared import digest_of

DEFAULTS = {"text": "sentence-transformers/all-MiniLM-L6-v2", "image": "facebook/dinov2-small"}
LONGEST_TEXT = 512  # tokens, if the model states no limit


class Encoder:
    """`kind` is text or image. Of a model that reads both, such as CLIP or SigLIP, only that tower is run."""

    def __init__(self, kind: str, name: str | None, device: torch.device) -> None:
        try:
            import transformers
        except ModuleNotFoundError as error:
            raise UserError(
                f"model.prior.condition={kind} needs transformers; run: pip install transformers"
            ) from error
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.kind = kind
        self.name = name or DEFAULTS[kind]
        source = str(Path(self.name).expanduser())
        reader: Any = transformers.AutoTokenizer if kind == "text" else transformers.AutoImageProcessor
        try:
            model, found = transformers.AutoModel.from_pretrained(
                source, trust_remote_code=False, output_loading_info=True
            )
            self.model = model.get_encoder() if model.config.is_encoder_decoder else model
            self.tower = getattr(self.model, f"get_{kind}_features", None)
            fits = self.tower or self.model.main_input_name == {"text": "input_ids", "image": "pixel_values"}[kind]
            require(fits, f"model.prior.encoder is {self.name}, which reads no {kind}")
            self.reader = reader.from_pretrained(source, trust_remote_code=False)
        except ImportError as error:  # such as SigLIP's tokenizer, without sentencepiece
            raise UserError(f"cannot load {self.name}: {str(error).strip().split('. ')[0]}") from error
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            problem = f"cannot load the {kind} encoder {self.name} ({cause})"
            raise UserError(f"{problem}; model.prior.encoder names a model on the hub, or a folder") from error
        absent = sorted(found["missing_keys"])  # which would be random, and others at each start
        needed = [key for key in absent if not key.startswith("pooler.")]
        require(not needed, f"the encoder {self.name} lacks weights, such as {', '.join(needed[:2])}")
        if absent:  # as in a classifier's checkpoint
            self.model.pooler = None
        self.model.float().eval()
        self.digest = digest_of(*(digest_of(x.numpy().tobytes()).encode() for x in self.model.state_dict().values()))
        self.model.to(device)

    def _inputs(self, prompts: Sequence[str | Image]) -> Any:
        if self.kind == "image":
            return self.reader(images=list(prompts), return_tensors="pt")
        longest = min(self.reader.model_max_length, LONGEST_TEXT)
        padding = "max_length" if self.tower else "longest"  # SigLIP reads its last place
        return self.reader(list(prompts), padding=padding, truncation=True, max_length=longest, return_tensors="pt")

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str | Image]) -> np.ndarray:
        """Unit vectors [N, E]: a tower's output, the mean of a sentence's tokens, or a picture's pooled features."""
        inputs = self._inputs(prompts).to(self.model.device)
        output = (self.tower or self.model)(**inputs)
        if self.kind == "text" and not self.tower:
            vectors = (output.last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
        elif output.get("pooler_output") is None:
            vectors = output.last_hidden_state[:, 0]  # the class token
        else:
            vectors = output.pooler_output.flatten(1)
        return F.normalize(vectors, dim=1).cpu().numpy()
