"""Two nodes under the real launchers end with the weights of two ranks on one node."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from baton import BUILD, SOURCE, free_port, read_lines, run, until

FIXTURES = SOURCE / "tests" / "fixtures"
WEIGHTS = "final/model.safetensors"
# It holds the third step back for as long as there is a file named `hold`.
REWARD = """
count=0
while read -r line; do
    count=$((count + 1))
    while [ $count -gt 16 ] && [ -e hold ]; do sleep 0.1; done
    echo ${#line}
done
"""
JOB = dict(
    task="grpo",
    device="cpu",
    model=FIXTURES / "models" / "qwen2",
    rewards=[dict(command=["sh", "-c", REWARD], timeout_seconds=600)],
    data=dict(train=FIXTURES / "jobs" / "prompts.jsonl", max_prompt_tokens=96),
    generation=dict(max_new_tokens=8, samples_per_prompt=2),
    training=dict(steps=4, batch_size=4, learning_rate=0.01),
    sharding=dict(stage=3),
)


def write_job(folder):
    path = folder / "run.json"
    path.write_text(json.dumps(JOB | dict(output_dir="out"), default=str))
    return path


def assert_as_on_one_node(folder):
    calm = run(folder / "calm", **JOB, ranks_per_node=2)
    assert (folder / "out" / WEIGHTS).read_bytes() == (calm / WEIGHTS).read_bytes()
    assert json.loads((folder / "out" / "run.json").read_text())["cluster"]["nodes"] == 2


def test_torchrun(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job = [BUILD / "coordinator" / "coordinator", "--config", write_job(tmp_path)]
    nodes = [subprocess.Popen([*command, f"--node-rank={node}", *job]) for node in (0, 1)]
    assert [node.wait(300) for node in nodes] == [0, 0]
    assert_as_on_one_node(tmp_path)


@pytest.fixture
def slurm(tmp_path):
    """A function that runs a command in a new cluster, and returns what it printed."""
    if os.geteuid() != 0 or not shutil.which("slurmctld"):
        pytest.skip("this needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    folder = tmp_path / "slurm"
    folder.mkdir()
    path = f"{BUILD / 'coordinator'}:{os.environ['PATH']}"
    environment = os.environ | dict(SLURM_CONF=str(folder / "slurm.conf"), PATH=path)
    apart = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
    script = SOURCE / "tests" / "peers" / "slurm.sh"
    cluster = subprocess.Popen([*apart, script], cwd=folder, env=environment)

    def within(*command):
        enter = ["nsenter", f"--target={cluster.pid}", "--net", "--mount", f"--wd={tmp_path}"]
        return subprocess.check_output([*enter, *command], env=environment, text=True).strip()

    try:
        until(lambda: cluster.poll() is not None or (folder / "started").exists())
        assert cluster.poll() is None
        yield within
    finally:
        cluster.kill()
        cluster.wait()


def test_slurm_stops_the_job_before_its_limit_and_requeues_it(tmp_path, slurm):
    script = tmp_path / "job.sbatch"
    example = (SOURCE / "examples" / "slurm" / "job.sbatch").read_text()
    script.write_text(example.replace("#SBATCH --gpus-per-node=8\n", ""))
    (tmp_path / "hold").touch()
    # Slurm looks at the time twice a minute, and signals up to a minute early.
    job = slurm("sbatch", "--parsable", "--time=6", script, "--config", write_job(tmp_path))

    def shows(*fields):
        return set(fields) <= set(slurm("scontrol", "show", "job", job).split())

    until(lambda: shows("Restarts=1", "JobState=PENDING"), 300)
    assert "stopped by signal 15" in (tmp_path / f"slurm-{job}.out").read_text()
    (tmp_path / "hold").unlink()
    time.sleep(1)  # a credential from the second of the requeue counts as revoked
    slurm("scontrol", "update", f"jobid={job}", "starttime=now", "timelimit=60")
    until(lambda: shows("JobState=COMPLETED"), 300)
    events = read_lines(tmp_path / "out" / "events.jsonl")
    assert [event["step"] for event in events if event["event"] == "resume"] == [2]
    assert_as_on_one_node(tmp_path)
