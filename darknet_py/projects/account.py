"""Counts what became of every image and box of a source, and says so."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Tally:
    """How often each thing happened, and where it first did. A thing is a phrase that follows a count."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, thing: str, where: str, count: int = 1) -> None:
        if count:
            self.counts[thing] += count
            self.examples.setdefault(thing, where)

    def lines(self) -> Iterator[str]:
        return (f"{count:,} {thing} (the first: {self.examples[thing]})" for thing, count in self.counts.items())


@dataclass
class Account:
    """`found` is counted as a source is read and `used` as the project is written, so that the two check each other."""

    sources: list[str] = field(default_factory=list)  # each with its kind
    images_found: int = 0
    images_used: Counter[str] = field(default_factory=Counter)  # by split
    images_left_out: Tally = field(default_factory=Tally)
    boxes_found: int = 0
    boxes_used: int = 0
    boxes_left_out: Tally = field(default_factory=Tally)
    splits: Counter[str] = field(default_factory=Counter)  # images, by where their split came from
    notes: Tally = field(default_factory=Tally)  # of what was used, but not just as it stood
    names: list[str] = field(default_factory=list)
    outcome: list[str] = field(default_factory=list)

    def left_out_lines(self) -> list[str]:
        tallies = {"images": self.images_left_out, "boxes": self.boxes_left_out}
        return [f"Of the {what}, {line}." for what, tally in tallies.items() for line in tally.lines()]

    def __str__(self) -> str:
        def balance(title: str, found: int, used: str, left_out: Tally) -> list[str]:
            line = f"{title}: {found:,} found = {used} + {left_out.counts.total():,} left out"
            return [line, *(f"  {reason}" for reason in left_out.lines())]

        sides = ", ".join(f"{count:,} {split}" for split, count in sorted(self.images_used.items()))
        lines = [f"Read {'; '.join(self.sources)}."]
        lines += balance(
            "Images", self.images_found, f"{self.images_used.total():,} used ({sides})", self.images_left_out
        )
        if self.boxes_found:
            lines += balance("Boxes", self.boxes_found, f"{self.boxes_used:,} used", self.boxes_left_out)
        lines.append(f"Classes: {len(self.names):,} ({', '.join(self.names[:8])}{', ...' * (len(self.names) > 8)})")
        lines.append("Split: " + "; ".join(f"{count:,} images {origin}" for origin, count in self.splits.items()))
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes.lines()), *self.outcome])
