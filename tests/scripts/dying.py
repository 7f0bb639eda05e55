"""Usage: dying.py STEP:RANKS,... SCRIPT [ARGUMENT...]. Runs a script, whose ranks die once each after those steps."""

import runpy
import sys
import time

import witness

from rerail.loop.stage import Stage

KILLS, usual = [kill.split(":") for kill in sys.argv.pop(1).split(",")], Stage.note_step


def note_step(stage, *facts):
    usual(stage, *facts)
    time.sleep(0.04)  # so that a newcomer has steps left to join in
    for step, ranks in KILLS:
        if int(step) == stage.cursor.step and str(witness.rank()) in ranks:
            witness.die(f"{step}-{witness.rank()}")


Stage.note_step = note_step
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
