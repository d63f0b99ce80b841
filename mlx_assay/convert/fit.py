"""`--fit`: the widest weights that leave room for the cache on a Mac."""

from dataclasses import replace

from mlx_assay.convert.job import Job
from mlx_assay.convert.options import Options
from mlx_assay.convert.plan import Plan, file_bytes
from mlx_assay.errors import InputError
from mlx_assay.quantize.width import AFFINE_BITS
from mlx_assay.runtimes.memory import GIB, footprint, parse_memory, room_on


def sized_to_fit(job: Job, floats: Plan) -> Options:
    """The job's options with a size in place of `fit`, or with none if the plan `floats` fits as it is."""
    options = job.options
    assert options.fit is not None
    mac = parse_memory(options.fit)
    if (needs := footprint(job.plan.config, 0)) is None:
        raise InputError("The stock runtime does not give this model's cache a size. Use --max-size.")
    tokens = needs.within(job.planned_context)
    room = room_on(mac) - needs.cache_bytes(tokens)
    if file_bytes(floats) <= room:
        return options.unquantized()
    narrowest = (each.width and replace(each.width, bits=AFFINE_BITS[0]) for each in job.plan.tensors)
    least = sum(replace(each, width=w).nbytes for each, w in zip(job.plan.tensors, narrowest, strict=True))
    if least > room:
        needs = replace(needs, weights=least)
        longest, smallest = needs.longest_on(mac), needs.smallest_mac(tokens)
        ways = [f"--fit {smallest // GIB}GB"] if smallest else []
        ways += [f"--context {longest}"] if longest > 1 else []
        advice = f"Try {' or '.join(ways)}." if ways else "Run it on several Macs."
        raise InputError(
            f"Even at 2 bits, {tokens:,} tokens of this model do not fit {options.fit}. {advice}"
        )
    return replace(options, fit=None, max_size=room)
