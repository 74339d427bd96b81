"""The commands of docs/tutorial.md without a shell, on a network so small that an emulator can train it."""

import re

from helpers import ROOT, run_cli, write_cfg

SMALL = """[net] batch=16 width=28 height=28 channels=3 min_crop=28 max_crop=28 learning_rate=0.02 policy=poly power=1
    [convolutional] filters=8 size=4 stride=4 batch_normalize=1 activation=leaky
    [connected] output=10 activation=linear [softmax]"""


def test_it_goes_the_whole_way(here, capsys):
    script = "\n".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.S))
    script = script.replace("--max-batches 30", f"--like {write_cfg(here / 'small.cfg', SMALL).name} --max-batches 300")
    script = script.replace("(224, 224)", "(28, 28)")
    output = "".join(run_cli(*words.split()).stdout for words in re.findall(r"(?m)^darknet-py (.*)", script))
    exec(re.search(r"<<'END'\n(.*?)END", script, re.S)[1], {})
    assert float(re.search(r"top 1: ([\d.]+)", output)[1]) > 0.7 and capsys.readouterr().out == "trouser\n"
    assert (here / "report/index.html").is_file()
