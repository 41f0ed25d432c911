"""Write tests/fixtures/checkpoints: tiny random models, and what transformers makes of them.

Run it by hand, with torch and transformers installed.
"""

from pathlib import Path

import numpy as np
import torch
import transformers as hf

FOLDER = Path(__file__).parents[1] / "fixtures" / "checkpoints"
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


def saved(model, name):
    """Every weight is random, so that no two can be swapped unnoticed."""
    for parameter in model.parameters():
        parameter.normal_(std=0.4)
    model.save_pretrained(FOLDER / name)
    return model.eval()


torch.manual_seed(0)
torch.set_grad_enabled(False)
ids = torch.tensor([[2, 9, 17, 3, 40, 41, 88, 3, 0, 0], [2, 5, 6, 7, 8, 3, 60, 61, 62, 3]])
segments = torch.tensor([[0, 0, 0, 0, 1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 0, 0, 1, 1, 1, 1]])
text = {"vocab_size": 96, "max_position_embeddings": 64}

bert = saved(hf.BertModel(hf.BertConfig(intermediate_size=12, **text, **SIZES)), "bert")
config = hf.DistilBertConfig(dim=8, n_layers=2, n_heads=2, hidden_dim=12, **text)
reader = saved(hf.DistilBertForQuestionAnswering(config), "distilbert")
answers = reader(ids, ids != 0)
config = hf.ViTConfig(image_size=12, patch_size=4, intermediate_size=12, **SIZES)
vit = saved(hf.ViTForImageClassification(config), "vit").vit
pixels = torch.randint(256, (2, 16, 20, 3), dtype=torch.uint8)
scaled = pixels.permute(0, 3, 1, 2) / 127.5 - 1

np.savez_compressed(
    FOLDER / "expected.npz",
    ids=ids,
    bert=bert(ids, ids != 0, segments).last_hidden_state,
    distilbert=torch.stack([answers.start_logits, answers.end_logits], dim=1),
    pixels=pixels,
    vit=vit(scaled, interpolate_pos_encoding=True).last_hidden_state[:, 0],
)
