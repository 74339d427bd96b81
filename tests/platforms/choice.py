"""Which tests run on each system. qemu is far slower than the processor, so it gets the small ones."""

# Against Darknet's recorded results and the float64 reference, in fp32 and, on x86, in int16.
KERNELS = [
    "test_recorded.py",
    "test_layers.py::test_activation_gradients",
    "test_layers.py::test_activations_are_right_and_finite_far_from_zero",
    "test_overruns.py::test_a_step_from_bytes_with_dropout_and_an_update",
    "test_separable.py::test_shortcuts_routes_and_shared_maps",
    "platforms/small_kernels.py",
]
MORE_KERNELS = [
    "test_layers.py",
    "test_overruns.py",
    "test_int16.py",
    "test_convolution.py::test_large_shapes",
    "test_convolution.py::test_verify_dilated_passes",
]
# This compiles on the system itself, and crowds its threads.
COMPILER = ["test_jit.py::test_helpers_miss_no_task_whether_they_sleep_or_are_shared"]
# Files, locks, pipes and signals.
PLUMBING = [
    "test_survival.py::test_a_stopped_run_resumes_to_the_same_bytes[classifier-term]",
    "test_survival.py::test_a_closed_pipe_or_a_lost_image_saves_first",
    "test_survival.py::test_two_runs_cannot_share_files",
    "test_survival.py::test_a_full_disk_leaves_the_last_checkpoint_whole",
    "test_survival.py::test_a_damaged_or_unwritable_cache_costs_time_only",
]
ALL_PLUMBING = [
    "test_survival.py",
    "test_outputs.py",
    "test_threads.py",
    "test_jit.py",
    "test_commands.py::test_a_pipe_gets_darknets_lines",
    "test_commands.py::test_paths_on_stdin",
    "test_deploying.py",
]
TUTORIAL = ["platforms/small_tutorial.py"]
AT_FULL_SPEED = [*MORE_KERNELS, *KERNELS, *ALL_PLUMBING, *TUTORIAL]
CHOICES = {
    "native": AT_FULL_SPEED,
    "windows": AT_FULL_SPEED,
    "aarch64": [*KERNELS, *COMPILER, *PLUMBING, *TUTORIAL],
    "nehalem": [*KERNELS, *COMPILER, *PLUMBING, *TUTORIAL],
    "sandybridge": KERNELS,
}


def tests_for(name: str) -> list[str]:
    """As pytest's arguments."""
    unwanted = "cuda or published or ncnn or (a_stopped_run and detector)"
    return ["-k", f"not ({unwanted})", "-m", "not thorough", *(f"tests/{test}" for test in CHOICES[name])]
