"""The scheduler, against a stand-in for the device whose caches hold tokens."""

import random
from itertools import takewhile

from hypothesis import given, settings
from hypothesis import strategies as st

from opforge._models.layers import BLOCK_SIZE
from opforge._runner.description import graph_size
from opforge._runner.plan import Outcome
from opforge._runner.pools import Pools, most_held
from opforge._runner.prefixes import PrefixTree, Score
from opforge._runner.scheduler import Scheduler
from opforge._runner.sequence import Sequence

STOP = 0


def next_token(history, seed):
    """`history` has each token with its row of the rotary table."""
    return hash((tuple(history), seed)) % 53


def history_of(sequence, tokens):
    first_row = sequence.long_after if len(tokens) > (sequence.long_after or 1000) else 0
    return list(enumerate(tokens, first_row))


def alone(sequence):
    """Its tokens, each from a pass over all that came before."""
    drawn = []
    while len(drawn) < sequence.max_new_tokens and STOP not in drawn:
        drawn.append(next_token(history_of(sequence, sequence.prompt + drawn), sequence.seed))
    return drawn


class Device:
    """Each place in the cache holds all the history up to it, as a real key depends on it."""

    def __init__(self, windows, has_states):
        self.windows, self.has_states = windows, has_states
        self.blocks = [{} for _ in windows]
        self.tables, self.states, self.drawn, self.tokens = {}, {}, [], 0
        self.accepted, self.luck = {}, random.Random(0)

    def place(self, window, slot, position):
        block = self.tables[window, slot, position // BLOCK_SIZE]
        return self.blocks[window].setdefault(block, {}), position % BLOCK_SIZE

    def history_before(self, slot, begin):
        if begin == 0:
            return ()
        block, row = self.place(0, slot, begin - 1)
        history = block[row]
        assert len(history) == begin and (not self.has_states or self.states[slot] == history)
        return history

    @staticmethod
    def copy(pool, pairs):
        sources, destinations = {s for s, _ in pairs}, {d for _, d in pairs}
        assert len(destinations) == len(pairs) and not sources & destinations
        for source, destination in pairs:
            pool[destination] = (
                dict(pool[source]) if isinstance(pool[source], dict) else pool[source]
            )

    def run(self, plan):
        for window, slot, first, blocks in plan.entries:
            self.tables |= {(window, slot, i): block for i, block in enumerate(blocks, first)}
        self.copy(self.states, plan.restored_states)
        histories, scores, reads = [], [], []
        for c in plan.chunks:
            lag = self.accepted[c.row] if c.lag else 0
            history = self.history_before(c.slot, c.positions.start + lag)
            tokens = c.tokens or [self.drawn[c.row + lag]]
            for i, position in enumerate(range(c.positions.start + lag, c.positions.stop + lag)):
                token = tokens[i] if i < len(tokens) else self.guess(history, c.sequence)
                histories.append(history := (*history, (c.rotary_rows[i] + lag, token)))
                for window, blocks in enumerate(c.blocks):
                    block = blocks[position // BLOCK_SIZE - c.positions.start // BLOCK_SIZE]
                    self.blocks[window].setdefault(block, {})[position % BLOCK_SIZE] = history
                if position in c.scored:
                    scores.append(Score(hash((history, c.sequence.prompt[position + 1])), {}))
            self.states[c.slot] = history
            reads.append((c.slot, c.positions.start + lag, len(history)))
        for slot, begin, end in reads:  # All is written before any is read.
            for window, size in enumerate(self.windows):
                for position in range(max(begin - (size or 9999) + 1, 0), end, 7):
                    block, row = self.place(window, slot, position)
                    assert block[row] == self.states[slot][: position + 1]
        self.drawn, self.accepted, hits = [], {}, []
        for d in plan.draws:
            own = histories[d.token : d.token + 1 + plan.drafts]
            drawn = [next_token(history, d.sequence.seed) for history in own]
            agree = (
                history[-1][1] == token for history, token in zip(own[1:], drawn, strict=False)
            )
            hits.append(sum(takewhile(bool, agree)))
            self.drawn += drawn
        for d, count, allowed in zip(plan.draws, hits, plan.allowed, strict=False):
            self.accepted[d.token] = min(count, allowed)
            self.states[d.slot] = histories[d.token + min(count, allowed)]
        self.copy(self.states, plan.state_copies)
        for window, pairs in plan.block_copies.items():
            self.copy(self.blocks[window], pairs)
        self.tokens += len(histories)
        return Outcome(self.drawn, [], scores, plan.drafts, tuple(hits))

    def guess(self, history, sequence):
        return next_token(history, sequence.seed) if self.luck.random() < 0.8 else -1


class AnyPace(random.Random):
    rests = False

    def __init__(self, most):
        super().__init__(0)
        self.most = most

    def choose(self, sequences):
        return self.choice([0, 1, self.most, self.most])

    def observe(self, hits, guesses):
        pass


def sequences_of(prompts, tree, samples=1, max_new_tokens=1, **options):
    sequences = []
    for index, prompt in enumerate(prompts):
        own = [Sequence(index, n, prompt, max_new_tokens, n, **options) for n in range(samples)]
        path = tree.path(prompt, own[0].prompt_logprobs, own[0].is_long)
        for sequence in own:
            sequence.prefixes = path
        sequences += own
    return sequences


def play(scheduler, device, chunk_tokens=10**6):
    """Returns the plans."""
    previous, plans = None, []
    while (plan := scheduler.plan()) or previous:
        current = plan and (plan, device.run(plan))
        if plan:
            assert sum(len(chunk.positions) for chunk in plan.chunks) == plan.tokens <= chunk_tokens
            plans.append(plan)
        if previous:
            list(scheduler.commit(*previous))
        previous = current
    return plans


PROMPTS = st.lists(
    st.tuples(
        st.sampled_from([1, 2, 63, 64, 65, 128, 150, 200]), st.sampled_from([0, 64, 70, 128, 999])
    ),
    min_size=1,
    max_size=6,
).map(
    lambda sizes: [
        [i if i < common else 1000 * k + i for i in range(n)] for k, (n, common) in enumerate(sizes)
    ]
)


@settings(max_examples=600)
@given(
    calls=st.lists(PROMPTS, min_size=1, max_size=2),
    samples=st.integers(1, 4),
    max_new_tokens=st.sampled_from([0, 1, 2, 30, 130]),
    most=st.integers(1, 6),
    spare_slots=st.integers(0, 2),
    spare_blocks=st.sampled_from([0, 1, 2, 5, 40]),
    chunk_tokens=st.sampled_from([3, 64, 100, 1000]),
    long_after=st.sampled_from([None, None, None, 2, 64, 65, 129, 151]),
    windows=st.sampled_from([[None], [2], [70], [None, 65], [30, 129]]),
    has_states=st.booleans(),
    top=st.sampled_from([None, 0]),
    drafts=st.sampled_from([0, 3, 7]),
)
def test_every_sequence_gets_its_own_tokens(
    calls,
    samples,
    max_new_tokens,
    most,
    spare_slots,
    spare_blocks,
    chunk_tokens,
    long_after,
    windows,
    has_states,
    top,
    drafts,
):
    tree, device = PrefixTree(), Device(windows, has_states)
    options = {"stop_tokens": frozenset({STOP}), "long_after": long_after, "prompt_logprobs": top}
    options["most_drafts"], pace = drafts, AnyPace(drafts) if drafts else None
    calls = [sequences_of(prompts, tree, samples, max_new_tokens, **options) for prompts in calls]
    longest = max(s.most_blocks for sequences in calls for s in sequences)
    sizes = {window: most_held(longest, window) + spare_blocks for window in windows}
    pools = Pools(most + spare_slots, sizes, has_states)
    for sequences in calls:
        scheduler = Scheduler(sequences, pools, most, chunk_tokens, len(calls) > 1, pace)
        play(scheduler, device, chunk_tokens)
        for s in sequences:
            assert s.generated == (wanted := alone(s))
            assert s.finish_reason == ("stop" if STOP in wanted else "length")
            history = tuple(history_of(s, s.prompt))
            scores = {i: x.logprob for prefix in s.prefixes for i, x in prefix.scores.items()}
            scored = enumerate(s.prompt[1:] if top == 0 else [])
            assert scores == {i: hash((history[: i + 1], token)) for i, token in scored}
        assert [pool.available for pool in pools.blocks] == list(sizes.values())
        assert pools.slots.available == most + spare_slots


def test_samples_take_their_prompt_once():
    sequences = sequences_of([list(range(200))], PrefixTree(), 3, 5)
    plan = Scheduler(sequences, Pools(3, {None: 6}, True), 3, 1000).plan()
    assert (len(plan.chunks), len(plan.draws), len(plan.block_copies[0])) == (1, 3, 2)
    assert sequences[0].blocks[0][:3] == sequences[2].blocks[0][:3]


@given(has_states=st.booleans(), top=st.sampled_from([None, 0]))
def test_a_few_shot_prefix_is_computed_once(has_states, top):
    prompts = [[7] * 641 + [k] * 15 for k in range(32)]
    sequences, device = (
        sequences_of(prompts, PrefixTree(), prompt_logprobs=top),
        Device([None], has_states),
    )
    plans = play(Scheduler(sequences, Pools(33, {None: 99}, has_states), 32, 8192), device)
    assert device.tokens == 640 + 32 * 16 and len(plans) == 2
    assert [s.cached_tokens for s in sequences] == [0] + [640] * 31


def test_prompts_that_wait_for_a_prefix_hold_no_others_up():
    prompts = [[question] * 130 + [choice] for question in range(8) for choice in range(4)]
    scheduler = Scheduler(
        sequences_of(prompts, PrefixTree()), Pools(64, {None: 99}, False), 64, 8192
    )
    assert [len(plan.chunks) for plan in play(scheduler, Device([None], False))] == [8, 24]


def test_a_generous_limit_does_not_cut_the_batch():
    sequences = sequences_of([[k] for k in range(8)], PrefixTree(), max_new_tokens=1000)
    assert len(Scheduler(sequences, Pools(8, {None: 16}, False), 8, 100).plan().draws) == 8


def test_graph_sizes_waste_less_than_a_fifth():
    assert all(count <= graph_size(count) < 1.25 * count for count in range(1, 1000))
