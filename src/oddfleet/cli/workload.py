"""The flags that name a model and its batches where there is no data, as in `bench` and `plan`."""

from typing import Annotated, Any

import typer

from oddfleet.bench.setup import DtypeName, OptimizerName, Precision


def count(text: str) -> Any:
    return typer.Option(metavar="N", min=1, help=text)


Model = Annotated[str, typer.Option(metavar="NAME", help="A built-in model, or a Hugging Face model's name or folder.")]
BatchSize = Annotated[int, count("Rows in a step, over all ranks.")]
Vocabulary = Annotated[int | None, count("Of a language model. Default: its own, or 256.")]
ImageSize = Annotated[int | None, count("An image's side in pixels. Default: the model's own, or 32.")]
Classes = Annotated[int | None, count("Of an image model. Default: its own, or 10.")]
Experts = Annotated[int | None, count("In each layer of a built-in mixture of experts.")]
Optimizer = Annotated[OptimizerName, typer.Option(metavar="NAME", help="adamw, adam, sgd or nesterov.")]
MixedPrecision = Annotated[Precision, typer.Option(metavar="NAME", help="Mixed precision: none, bf16 or fp16.")]
Dtype = Annotated[
    DtypeName, typer.Option(metavar="NAME", help="Of the parameters: float32, bfloat16, float16 or float64.")
]
