"""Small synthetic data sets, for runs without `--data`. A score on them shows only that a model can learn."""

import random

from fastmc.recipes.readers.babi import Story
from fastmc.recipes.readers.cloze import PLACEHOLDER
from fastmc.recipes.readers.dialogues import Exchange
from fastmc.recipes.readers.squad import Question

PEOPLE = ("Mary", "John", "Sandra", "Daniel")
PLACES = ("kitchen", "garden", "office", "hallway", "bedroom", "cellar")
MOVES = ("went", "moved", "walked", "ran")
SMALL_TALK = ("Hello.", "How are you?", "It is cold today.", "Thank you.")


def stories(count: int = 4000, seed: int = 0) -> list[Story]:
    """People move between rooms, and the question is where one of them is now."""
    rng, result = random.Random(seed), []
    for group in range(count):
        moves = [(rng.choice(PEOPLE), rng.choice(PLACES)) for _ in range(rng.randint(1, 6))]
        facts = tuple(f"{person} {rng.choice(MOVES)} to the {place}." for person, place in moves)
        person, last = rng.choice(list({person: index for index, (person, _) in enumerate(moves)}.items()))
        result.append(Story(facts, f"Where is {person}?", (moves[last][1],), (last,), group))
    return result


def dialogues(count: int = 3000, seed: int = 0) -> list[Exchange]:
    """One turn, mixed with small talk, says where a person is, and the last turn asks for that room."""
    rng, result = random.Random(seed), []
    for group in range(count):
        person, place, turns = rng.choice(PEOPLE), rng.choice(PLACES), rng.sample(SMALL_TALK, rng.randint(0, 2))
        relevant = rng.randint(0, len(turns))
        turns.insert(relevant, f"{person} {rng.choice(MOVES)} to the {place}.")
        result.append(Exchange((*turns, f"Where is {person}?"), f"In the {place}.", (relevant,), group))
    return result


def questions(count: int = 2000, seed: int = 0, *, cloze: bool = False) -> list[Question]:
    """Each person is in one room, and the question is who is in a given room. With `cloze`, names are @entity ids."""
    rng, result = random.Random(seed), []
    names = [f"@entity{number}" for number in range(20)] if cloze else PEOPLE
    for group in range(count):
        pairs = list(zip(rng.sample(names, 4), rng.sample(PLACES, 4), strict=True))
        sentences = [f"{person} {rng.choice(MOVES)} to the {place}." for person, place in pairs]
        sentences += [f"{person} was tired." for person, _ in rng.sample(pairs, 2)]
        passage, (person, place) = " ".join(rng.sample(sentences, len(sentences))), rng.choice(pairs)
        start = passage.rindex(f"{person} ", 0, passage.index(place))
        question = f"{PLACEHOLDER} is in the {place}." if cloze else f"Who is in the {place}?"
        result.append(Question(passage, question, (person,), start, str(group), group))
    return result
