"""In-batch negatives on a pretrained encoder, written for one process: a step's time, beside one machine and the limit.

oddfleet emulate --speeds 1,0.33 -- python benchmarks/negatives.py
oddfleet run --ranks 2 benchmarks/negatives.py --pairs 512 --microbatch-size 32 --no-alone
"""

import argparse
import json
import resource
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoModel

import oddfleet

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--pairs", type=int, default=64)
parser.add_argument("--length", type=int, default=32)
parser.add_argument("--microbatch-size", type=int)
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--alone", action=argparse.BooleanOptionalAction, default=True)
options = parser.parse_args()
WARM_STEPS = 4


def embed(model, tokens):
    mask = tokens["attention_mask"][..., None]
    return F.normalize((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))


def loss(model, batch):
    queries, documents = embed(model, batch["queries"]), embed(model, batch["documents"])
    return F.cross_entropy(20 * queries @ documents.T, torch.arange(len(queries), device=queries.device))


def batch(step):
    generator = torch.Generator().manual_seed(step)

    def texts():
        lengths = torch.randint(options.length // 2, options.length + 1, (options.pairs, 1), generator=generator)
        ids = torch.randint(1000, 30000, (options.pairs, options.length), generator=generator)
        return {"input_ids": ids, "attention_mask": (torch.arange(options.length) < lengths).long()}

    return {"queries": texts(), "documents": texts()}


def with_optimizer():
    model = AutoModel.from_pretrained(options.model).train()
    return model, torch.optim.AdamW(model.parameters(), lr=2e-5)


def seconds_of(step, number, *, together):
    dist.barrier()
    start = time.perf_counter()
    step(batch(number))
    if together:
        dist.barrier()
    return time.perf_counter() - start


def main():
    dist.init_process_group("gloo")
    plain, optimizer = with_optimizer() if options.alone else (None, None)

    def alone(batch):
        optimizer.zero_grad()
        loss(plain, batch).backward()
        optimizer.step()

    def on_the_fleet(batch):
        phases.append(trainer.step(batch).diagnostics)

    own, ours, phases = [], [], []
    with oddfleet.Trainer(*with_optimizer(), loss, microbatch_size=options.microbatch_size) as trainer:
        for number in range(options.rounds + WARM_STEPS * options.alone):
            ours.append(seconds_of(on_the_fleet, number, together=True))
            if options.alone and number >= WARM_STEPS - 1:
                own.append(seconds_of(alone, number, together=False))
        shares = [round(share, 2) for share in trainer.plan.shares]
    figures = {"oddfleet": statistics.median(ours[-options.rounds :])}
    if options.alone:
        each = [None] * dist.get_world_size()
        dist.all_gather_object(each, statistics.median(own[1:]))
        figures |= {"alone": min(each), "limit": 1 / sum(1 / seconds for seconds in each)}
    figures["peak_gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    if dist.get_rank() == 0:
        print(json.dumps({name: round(value, 2) for name, value in figures.items()} | {"shares": shares}))
    names = ["forward_seconds", "backward_seconds", "sync_seconds", "optimizer_seconds"]
    medians = {name: round(statistics.median(each[name] for each in phases[1:] or phases), 2) for name in names}
    print(json.dumps({"rank": dist.get_rank()} | medians))
    dist.destroy_process_group()


main()
