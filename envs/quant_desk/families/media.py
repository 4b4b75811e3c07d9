"""Media production: subtitles, images and scripts."""

from collections.abc import Sequence
from decimal import Decimal
from itertools import accumulate

from envs.quant_desk.families.family import (
    STRING_GRADER,
    DecimalAnswer,
    Domain,
    Problem,
    make_num_spec,
    round_unambiguous,
)
from envs.quant_desk.families.formatting import format_lines, format_time
from envs.quant_desk.families.seeded_random import SeededRandom

domain = Domain("media")

CHANNELS = ("red", "green", "blue")
CAPTIONS = ("[music]", "[laughter]", "[door opens]", "[applause]", "[phone rings]", "[thunder]")


def format_timestamp(milliseconds: int) -> str:
    seconds, remainder = divmod(milliseconds, 1000)
    return f"{format_time(seconds // 60)}:{seconds % 60:02},{remainder:03}"


def shift_timestamp(start_milliseconds: int, delay_seconds: Decimal) -> str:
    return format_timestamp(start_milliseconds + int(delay_seconds * 1000))


def compute_channel_mean(pixels: Sequence[Sequence[int]], channel: int) -> Decimal:
    return Decimal(sum(pixel[channel] for pixel in pixels)) / len(pixels)


def format_reading_time(words: int, words_per_minute: int) -> str:
    minutes, seconds = divmod(int(round_unambiguous(Decimal(60 * words) / words_per_minute, 0)), 60)
    return f"{minutes}:{seconds:02}"


@domain.register_family("me-srt-shift", "easy", STRING_GRADER)
def _generate_subtitles_problem(rng: SeededRandom) -> Problem:
    times = list(accumulate((rng.draw_int(500, 3500, 50) for _ in range(5)), initial=rng.draw_int(0, 600_000, 50)))
    cues = format_lines(
        f"{cue + 1}\n{format_timestamp(times[2 * cue])} --> {format_timestamp(times[2 * cue + 1])}\n{caption}"
        for cue, caption in enumerate(rng.draw_sample(CAPTIONS, 3))
    )
    cue, delay = rng.draw_int(0, 2), rng.draw_decimal(0.25, 9.95, 2)
    question = f"These subtitles need a delay of {delay} seconds:{cues}When does number {cue + 1} then appear?"
    return f"{question} Write it as HH:MM:SS,mmm.", shift_timestamp(times[2 * cue], delay)


@domain.register_family("me-ppm", "medium", make_num_spec(0.005))
def _generate_image_problem(rng: SeededRandom) -> Problem:
    # Each channel has a separate range, because the mean over the full range is always near 128.
    minimums = [rng.draw_int(0, 195) for _ in CHANNELS]
    pixels = [[rng.draw_int(minimum, minimum + 60) for minimum in minimums] for _ in range(12)]
    channel = rng.draw_int(0, 2)
    image = format_lines(["P3", "4 3", "255", *(" ".join(map(str, pixel)) for pixel in pixels)])
    question = f"After its three header lines, this PPM file has one RGB pixel a line:{image}"
    return f"{question}Average the {CHANNELS[channel]} values.", DecimalAnswer(compute_channel_mean(pixels, channel), 1)


@domain.register_family("me-readtime", "easy", STRING_GRADER)
def _generate_reading_time_problem(rng: SeededRandom) -> Problem:
    words, pace = rng.draw_int(200, 6000), rng.draw_int(110, 210)
    question = (
        f"A presenter speaks {pace} words a minute. How long do {words} words take, to the nearest second? "
        "Write minutes:seconds, as M:SS with no zero before the minutes."
    )
    return question, format_reading_time(words, pace)
