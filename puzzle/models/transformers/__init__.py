"""The families of published transformers. Each is a `Model` over shared blocks, with a table of its weights' names."""

from puzzle.models.transformers.base import Transformer
from puzzle.models.transformers.bert import Bert
from puzzle.models.transformers.distilbert import DistilBert
from puzzle.models.transformers.gpt2 import GPT2
from puzzle.models.transformers.llama import Llama
from puzzle.models.transformers.roberta import Roberta, XLMRoberta
from puzzle.models.transformers.vit import ViT

# By the `model_type` of a config.
FAMILIES: dict[str, type[Transformer]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "gpt2": GPT2,
    "llama": Llama,
    "roberta": Roberta,
    "vit": ViT,
    "xlm-roberta": XLMRoberta,
}
