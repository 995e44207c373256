"""The scheduler, against a stand-in for the device whose caches hold tokens."""

from hypothesis import given, settings
from hypothesis import strategies as st

from opforge._models.layers import BLOCK_SIZE
from opforge._runner.executor import graph_size
from opforge._runner.scheduler import Scheduler, Sequence

STOP = 0


def next_token(history, seed):
    """`history` has each token with its row of the rotary table."""
    return hash((tuple(history), seed)) % 23


def alone(sequence):
    """Its tokens, each from a pass over all that came before."""
    drawn = []
    while len(drawn) < sequence.max_new_tokens and STOP not in drawn:
        tokens = sequence.prompt + drawn
        first_row = sequence.long_after if len(tokens) > (sequence.long_after or 1000) else 0
        drawn.append(next_token(enumerate(tokens, first_row), sequence.seed))
    return drawn


class Device:
    def __init__(self):
        self.blocks, self.states, self.drawn = {}, {}, []

    def run(self, plan):
        histories = []
        for sequence, positions, rotary_rows, tokens, row in plan.chunks:
            state = self.states[sequence.slot] if positions.start else []
            turned = zip(rotary_rows, tokens or [self.drawn[row]], strict=True)
            for position, token in zip(positions, turned, strict=True):
                self.blocks.setdefault(sequence.blocks[position // BLOCK_SIZE], {})[
                    position % BLOCK_SIZE
                ] = token
                state = [*state, token]
                histories.append(state)
            self.states[sequence.slot] = state
            assert state == [
                self.blocks[sequence.blocks[p // BLOCK_SIZE]][p % BLOCK_SIZE]
                for p in range(positions.stop)
            ]
        self.drawn = [next_token(histories[d.token], d.sequence.seed) for d in plan.draws]
        for pool, pairs in ((self.blocks, plan.block_copies), (self.states, plan.state_copies)):
            pool.update({destination: pool[source].copy() for source, destination in pairs})
        return self.drawn


@settings(max_examples=300)
@given(
    lengths=st.lists(st.sampled_from([1, 2, 63, 64, 65, 128, 150]), min_size=1, max_size=6),
    samples=st.integers(1, 4),
    max_new_tokens=st.sampled_from([1, 2, 30, 66]),
    slots=st.integers(1, 6),
    spare_blocks=st.integers(0, 9),
    chunk_tokens=st.sampled_from([1, 3, 64, 1000]),
    long_after=st.sampled_from([None, None, 2, 64, 65, 129, 151]),
)
def test_every_sequence_gets_its_own_tokens(
    lengths, samples, max_new_tokens, slots, spare_blocks, chunk_tokens, long_after
):
    prompts = [[100 * index + i for i in range(length)] for index, length in enumerate(lengths)]
    options = {"stop_tokens": frozenset({STOP}), "long_after": long_after}
    sequences = [
        Sequence(index, number, prompt, max_new_tokens, number, **options)
        for index, prompt in enumerate(prompts)
        for number in range(samples)
    ]
    blocks = max(s.blocks_needed for s in sequences) + spare_blocks
    scheduler, device = Scheduler(sequences, slots, blocks, chunk_tokens), Device()
    previous = None
    while (plan := scheduler.plan()) or previous:
        current = plan and (plan, device.run(plan))
        if plan:
            assert sum(len(chunk.positions) for chunk in plan.chunks) <= chunk_tokens
        if previous:
            scheduler.commit(*previous)
        previous = current

    for sequence in sequences:
        wanted = alone(sequence)
        assert sequence.generated == wanted
        assert sequence.finish_reason == ("stop" if STOP in wanted else "length")
    assert sorted(scheduler._free_blocks) == list(range(blocks))


def test_samples_take_their_prompt_once():
    sequences = [Sequence(0, number, list(range(200)), 5, number) for number in range(3)]
    plan = Scheduler(sequences, 3, 6, 1000).plan()
    assert (len(plan.chunks), len(plan.draws), len(plan.block_copies)) == (1, 3, 2)
    assert sequences[0].blocks[:3] == sequences[2].blocks[:3]


def test_graph_sizes_waste_less_than_a_fifth():
    assert all(count <= graph_size(count) < 1.25 * count for count in range(1, 1000))
