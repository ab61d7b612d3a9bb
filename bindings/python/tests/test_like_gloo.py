"""Programs that work on Gloo, and need a backend inside PyTorch's own process group to work on Ringfold."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # Imported here once, and not by each rank.
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import groups, processes
from test_torch import same, sample, strided
from torch._C import _distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import ringfold
import ringfold.torch
from ringfold._torch import register, rendezvous

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
needs_backend = pytest.mark.skipif(not register.CAN_SUBCLASS_BACKEND, reason="it needs PyTorch 2.14")


def trained(group, prepare):
    """The weights after three steps of the DDP model that `prepare` returns."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    model = prepare(DistributedDataParallel(layers, process_group=group))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        optimiser.zero_grad()
        model(sample(10 * step + group.rank(), 4, 8)).square().sum().backward()
        optimiser.step()
    return [parameter.detach() for parameter in layers.parameters()]


def trains_as_on_gloo(prepare):
    def body(rank, size):
        same(trained(dist.group.WORLD, prepare), trained(dist.new_group(backend="gloo"), prepare))

    groups(2, body)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_ddp_model_trains(compiler):
    trains_as_on_gloo(lambda model: torch.compile(model, backend=compiler))


def test_the_built_in_fp16_hook_trains():
    def prepare(model):
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        return model

    trains_as_on_gloo(prepare)


@needs_backend
@pytest.mark.parametrize(
    ("backend", "names"),
    [("cpu:gloo,cuda:ringfold", ["gloo", "ringfold"]), ("cpu:ringfold,cuda:gloo", ["ringfold", "gloo"])],
)
def test_each_device_gets_the_backend_that_is_named_for_it(backend, names):
    def body(rank, size):
        served = [dist.group.WORLD._get_backend(torch.device(device)) for device in ["cpu", "cuda"]]
        dist.all_reduce(out := torch.tensor([rank + 1]))
        assert [it.name() for it in served] == names and out == 3
        ours = served[names.index("ringfold")]
        assert ours._get_sequence_number_for_group() == (names[0] == "ringfold")

    groups(2, body, backend=backend)


def test_releases_before_2_14_get_a_whole_group_and_refuse_half_of_one():
    def body(rank):
        if register.CAN_SUBCLASS_BACKEND:
            register.CAN_SUBCLASS_BACKEND = False
            register._intercept_new_groups()
        place = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        with pytest.raises(ringfold.ArgumentError, match="only a whole group"):
            dist.init_process_group("cpu:gloo,cuda:ringfold", **place)
        dist.init_process_group("ringfold", **place)
        work = dist.group.WORLD.allreduce(tensor=torch.ones(2), op=dist.ReduceOp.MAX)
        assert work.wait() and work.is_completed() and type(dist.group.WORLD).__name__ == "WholeGroup"
        dist.barrier()

    processes(1, body)


@needs_backend
def test_the_profiler_and_dispatch_modes_see_the_calls():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(str(function))
            return function(*arguments, **keywords or {})

    def body(rank, size):
        out = torch.ones(2)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            dist.all_reduce(out)
        assert "c10d::allreduce_" in [event.name for event in profile.events()]
        with Recorder():
            dist.all_reduce(out, async_op=True).wait()
        assert "c10d.allreduce_.default" in seen
        same(out, torch.full((2,), 4.0))

    seen = []
    groups(2, body)


@needs_backend
def test_pytorchs_checks_of_nans_and_shapes_work():
    def body(rank, size):
        os.environ["TORCH_DIST_NAN_CHECK"] = "1"
        with pytest.raises(RuntimeError, match="NaN"):
            dist.all_reduce(torch.tensor([torch.nan]), group=dist.new_group())
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        group = dist.new_group()
        work = dist.all_reduce(out := torch.ones(2), group=group, async_op=True)
        assert work.wait() and work.is_completed() and out[0] == 2
        with pytest.raises(RuntimeError, match="mismatch"):
            dist.all_reduce(torch.ones((2, 3) if rank else (3, 2)), group=group)

    groups(2, body)


def test_the_methods_of_the_group_take_all_their_forms():
    def body(rank, size):
        group = dist.group.WORLD
        assert group._device_types == [torch.device("cpu")]
        work = group.allreduce(tensor=(out := torch.tensor([rank + 2])), op=dist.ReduceOp.PRODUCT)
        while not work.is_completed():
            time.sleep(0.001)
        assert out == 6 and work.is_success() and work.result()[0] is out
        group.broadcast(out := torch.tensor([rank]), root=1).wait()
        assert out == 1
        group.allgather(
            output_tensors=(parts := [out, out.clone()]), input_tensor=torch.tensor([rank])
        ).wait()
        assert parts == [0, 1]
        group.barrier(timeout=timedelta(seconds=30)).wait()
        if not register.CAN_SUBCLASS_BACKEND:
            return
        dist.gather_single(torch.tensor([rank + 5]), whole := torch.zeros(2, dtype=torch.int64), dst=1)
        assert whole.tolist() == [[0, 0], [5, 6]][rank]
        mirrored = group.split_group([1, 0])
        alone = group.split_group([1])
        mirrored.broadcast(out := torch.tensor([rank]), root=0).wait()
        assert out == 1 and mirrored.rank() == 1 - rank
        assert alone.size() == 1 if rank else alone is None

    groups(2, body)


@needs_backend
def test_the_methods_of_the_backend_take_their_short_forms():
    def body(rank, size):
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        out = torch.tensor([rank + 2])
        work = backend.allreduce(out, dist.ReduceOp.PRODUCT)
        assert work.wait() and work.is_completed() and out == 6
        assert backend.allreduce([out]).wait() and out == 12
        out += rank
        assert backend.broadcast(out, 1).wait() and out == 13
        out += rank
        assert (backend.recv([out], srcRank=0, tag=0) if rank else backend.send([out], 1, 0)).wait()
        assert backend.barrier().wait() and out == 13

    groups(2, body)


@pytest.mark.parametrize(
    "how", ["set_timeout", pytest.param("_set_pg_timeout", marks=needs_backend), "option", "async option"]
)
def test_a_changed_timeout_and_a_calls_own_are_obeyed(how):
    def body(rank, size):
        group = dist.new_group()
        short = timedelta(seconds=1)
        dist.barrier(timeout=timedelta(seconds=20))
        if rank == 0:
            start = time.monotonic()
            with pytest.raises(ringfold.RankTimeout, match="rank 1"):
                if how == "set_timeout":
                    group.set_timeout(short)
                    dist.all_reduce(torch.ones(1), group=group)
                elif how == "_set_pg_timeout":
                    dist.distributed_c10d._set_pg_timeout(short, group)
                    dist.all_reduce(torch.ones(1), group=group)
                elif how == "option":
                    dist.barrier(group, timeout=short)
                else:
                    group.allreduce(torch.ones(1), timeout=short).wait()
            assert time.monotonic() - start < 30
        dist.barrier()

    groups(2, body)


def test_a_calls_own_timeout_is_not_that_of_other_calls():
    def body(rank, size):
        group = dist.new_group()
        time.sleep(1.5 * rank)
        earlier = dist.all_reduce(out := torch.tensor([rank + 1]), group=group, async_op=True)
        # The root of a short broadcast waits for nobody, so the short timeout cannot end this call itself.
        options = dist.BroadcastOptions()
        options.timeout = timedelta(seconds=60 if rank else 0.2)
        options.asyncOp = False
        group.broadcast([torch.ones(1)], options)
        assert earlier.wait() and out == 3

    groups(2, body)


def test_a_new_group_waits_for_its_ranks_for_its_own_timeout():
    def body(rank, size):
        dist.group.WORLD.set_timeout(timedelta(seconds=60 if rank else 0.1))
        time.sleep(2 * rank)
        group = dist.new_group(timeout=timedelta(seconds=60))
        dist.group.WORLD.set_timeout(timedelta(seconds=60))
        dist.all_reduce(out := torch.tensor([rank + 1]), group=group)
        assert out == 3

    groups(2, body)


# After 200 later calls, the differing one shows only in the digest of all calls.
@pytest.mark.parametrize(("later_calls", "text"), [(0, "root"), (200, "differed")])
def test_destroying_a_group_reports_a_mismatch_that_no_call_could_see(later_calls, text):
    def body(rank, size):
        for _ in range(3):  # Later groups have mismatches with the same message.
            group = dist.new_group()
            with pytest.raises(ringfold.MismatchError, match=text):
                # Rank 0 finishes its calls before rank 1 begins.
                time.sleep(0.3 * rank * bool(later_calls))
                dist.broadcast(torch.ones(1), rank, group)
                for _ in range(later_calls):
                    dist.broadcast(torch.ones(0), 0, group)
                dist.destroy_process_group(group)

    groups(2, body)


def test_a_hundred_groups_share_the_processs_threads_and_descriptors():
    def body(rank, size):
        def resources():
            return len(os.listdir("/proc/self/task")) + len(os.listdir("/proc/self/fd"))

        before = resources()
        made = [dist.new_group() for _ in range(100)]
        assert resources() - before < 10
        dist.all_reduce(out := torch.tensor([rank]), group=made[-1])
        assert out == 3

    groups(3, body)


def test_a_group_of_ones_own_can_be_made_again_with_other_ranks(tmp_path):
    def body(rank):
        for quorum, ranks in enumerate([[0, 1, 2], [2, 0]]):
            if rank in ranks:
                store = dist.PrefixStore(str(quorum), dist.FileStore(str(tmp_path / "store"), -1))
                group = ringfold.torch.process_group(store, ranks.index(rank), len(ranks))
                group.allreduce([out := torch.tensor([rank + 1])]).get_future().wait()
                assert out == sum(ranks) + len(ranks)
                member = weakref.ref(getattr(group._get_backend(out.device), "member", None) or group.member)
                del group  # As torchft does, it does not shut the group down.
                gc.collect()
                assert member() is None

    processes(3, body)


def test_destroying_a_group_waits_for_its_async_work():
    def body(rank, size):
        group = dist.new_group()
        time.sleep(11 * rank)  # Closing once gave up after 10 s.
        dist.all_reduce(out := torch.tensor([rank + 1]), group=group, async_op=True)
        dist.destroy_process_group(group)
        assert out == 3

    groups(2, body)


class StoreThatCannotDelete(dist.Store):
    def __init__(self, path):
        super().__init__()
        self.inner = dist.FileStore(path, -1)

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def check(self, keys):
        return self.inner.check(keys)


@pytest.mark.parametrize(
    ("dead", "has_posted", "late"), [(1, False, 0), (1, True, 0), (0, True, 1), (0, False, 0)]
)
def test_a_restart_joins_on_the_store_of_an_attempt_that_died(tmp_path, dead, has_posted, late):
    def initialise(rank, seconds):
        place = {"store": store, "rank": rank, "world_size": 2}
        dist.init_process_group("ringfold", timeout=timedelta(seconds=seconds), **place)

    def first_attempt(rank):
        """It ends with the id handed over, or else with one rank waiting for the other."""
        rendezvous.IdRequest.join = rendezvous.IdIssuer.join = lambda *_: os._exit(9 * (rank == dead))
        if rank == dead and not has_posted:
            os._exit(9)
        with contextlib.suppress(ringfold.RankTimeout):
            initialise(rank, 60 if has_posted else 0.2)

    def second_attempt(rank):
        time.sleep(0.3 * (rank == late))
        initialise(rank, 60)
        dist.all_reduce(out := torch.tensor([rank + 1]))
        assert out == 3
        dist.destroy_process_group()

    store = StoreThatCannotDelete(str(tmp_path / "store"))
    processes(2, first_attempt, {dead: 9})
    processes(2, second_attempt)


@pytest.mark.parametrize("hosts", [1, 2])
def test_the_id_is_local_just_when_all_ranks_are_on_one_host(tmp_path, hosts):
    def body(rank):
        # A trainer on one host has these, whoever else is in the group.
        os.environ.update(LOCAL_WORLD_SIZE="1", WORLD_SIZE="1")
        make = rendezvous.IdIssuer
        asked = []
        rendezvous.IdIssuer = lambda is_local, settings: asked.append(is_local) or make(is_local, settings)
        rendezvous._network = lambda: str(rank % hosts)
        dist.init_process_group("ringfold", f"file://{tmp_path}/store", rank=rank, world_size=2)
        dist.barrier()
        assert asked == ([] if rank else [hosts == 1])
        dist.destroy_process_group()

    processes(2, body)


def test_a_job_at_a_loopback_address_is_not_opened_by_a_request_that_claims_to_be_remote():
    def body(_):
        def ask():
            rendezvous._network = lambda: threading.current_thread().name
            with pytest.raises(ringfold.RankTimeout):
                rendezvous.join(store.clone(), 1, 2, timedelta(seconds=2))

        store = dist.PrefixStore("group", dist.TCPStore("127.0.0.1", 0, is_master=True))
        threading.Thread(target=ask).start()
        with pytest.raises(ringfold.Error, match="loopback address"):
            rendezvous.join(store, 0, 2, timedelta(seconds=60))

    processes(1, body)


def test_a_rank_whose_place_is_taken_says_so():
    def body(_):
        def answer_another_request():
            store.wait(["ringfold/first/1"])
            store.set("ringfold/first/answered", "")

        store = dist.HashStore()
        store.set("ringfold/attempt", "first")
        threading.Thread(target=answer_another_request).start()
        with pytest.raises(ringfold.Error, match=r"^another process has taken the place of rank 1"):
            rendezvous.join(store, 1, 2, timedelta(seconds=60))

    processes(1, body)


def test_the_store_never_holds_the_id(tmp_path):
    def body(rank):
        comm = rendezvous.join(dist.FileStore(str(path), -1), rank, 2, timedelta(seconds=60))
        comm.barrier()
        assert (
            b"answered" in path.read_bytes() and ringfold.unique_id(local=True)[:4] not in path.read_bytes()
        )

    path = tmp_path / "store"
    processes(2, body)


def test_gloos_choice_of_interface_is_honoured():
    def body(rank):
        del os.environ["RINGFOLD_SOCKET_IFNAME"]
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
        with pytest.raises(ringfold.Error, match="absent0"):
            rendezvous.IdIssuer(False, rendezvous.settings(timedelta(seconds=5), None))

    processes(1, body)


def test_a_signal_handler_may_call_barrier_during_a_blocked_call():
    def body(rank, size):
        events = []
        if rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: (dist.barrier(), events.append("handled")))
            signal.setitimer(signal.ITIMER_REAL, 0.5)
        else:
            time.sleep(1.5)
        dist.all_reduce(out := torch.tensor([rank + 1]))
        if rank == 1:
            dist.barrier()
        assert out == 3 and events == ([] if rank else ["handled"])

    groups(2, body)


def test_thousands_of_strided_calls_may_be_pending_and_keep_their_order():
    def body(rank, size):
        tensors = [strided(torch.full((2, 2), float(index))) for index in range(2000)]
        for tensor in tensors * 2:
            dist.all_reduce(tensor, async_op=True)
        dist.barrier()
        same(torch.stack(tensors), 4 * torch.arange(2000.0).view(-1, 1, 1).expand(-1, 2, 2))

    groups(2, body)


def test_calls_that_only_move_data_take_any_type():
    def body(rank, size):
        every = [torch.arange(12, dtype=torch.uint8).view(3, 4) + 100 * it for it in range(size)]
        for name in ["float8_e4m3fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2", "bits16"]:
            ours = every[rank].clone().view(getattr(torch, name))
            whole = torch.zeros(6, 4, dtype=torch.uint8)
            dist.all_gather_into_tensor(whole.view(ours.dtype), ours)
            same(whole, torch.cat(every))
            dist.broadcast(ours.t(), 1)
            same(ours.view(torch.uint8), every[1])

    groups(2, body)


def test_a_premultiplied_sum_of_bf16_is_rounded_once():
    def body(rank, size):
        every = [torch.randn(999, generator=torch.Generator().manual_seed(it)).bfloat16() for it in range(2)]
        dist.all_reduce(out := every[rank].clone(), dist._make_nccl_premul_sum(0.8125))
        same(out, (0.8125 * every[0].float() + 0.8125 * every[1].float()).bfloat16())

    groups(2, body)


@needs_backend
def test_work_is_numbered_reports_its_outcome_and_leaves_pytorchs_registry():
    def body(rank, size):
        with functional.allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(out := torch.ones(1))
            work = dist.all_reduce(out, async_op=True)
            assert c10d._get_work_registry_size() == 1
            work.wait()
            assert c10d._get_work_registry_size() == 0
        assert work._get_sequence_number() == dist.group.WORLD._get_sequence_number_for_group() == 2
        assert c10d.WorkResult(work.get_future_result().wait()) == c10d.WorkResult.SUCCESS

    groups(2, body)


def test_lists_may_repeat_a_tensor_and_tensors_may_be_empty():
    def body(rank, size):
        dist.all_gather([out := torch.zeros(1 << 18)] * size, sample(rank, 1 << 18))
        same(out, sample(size - 1, 1 << 18))
        dist.reduce_scatter(out, [sample(rank, 1 << 18)] * size)
        same(out, sample(0, 1 << 18) + sample(1, 1 << 18))
        empty = torch.empty(0)
        dist.all_gather([empty, empty], empty)
        dist.all_to_all_single(empty, empty)
        dist.scatter(empty, None if rank else [empty, empty])
        (dist.recv if rank else dist.send)(empty, 1 - rank)

    groups(2, body)


UNMODIFIED = """
import torch, torch.distributed as dist
dist.init_process_group()
for group in [dist.group.WORLD, dist.new_group(backend="gloo")]:
    dist.all_reduce(x := torch.tensor([1.0 + dist.get_rank()]), dist.ReduceOp.AVG, group)
    backend = type(group._get_backend(x.device)).__module__ + type(group).__module__
    assert x == 1.5 and "ringfold" in backend
torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()
"""


def test_an_unmodified_gloo_program_runs_on_ringfold_and_says_so_once():
    command = [sys.executable, "-m", "ringfold", "run", "-n", "2", "--", sys.executable, "-c", UNMODIFIED]
    environment = os.environ | {"RINGFOLD_REPLACE": " Gloo"}
    run = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, timeout=200)
    assert run.returncode == 0 and run.stderr.count("RINGFOLD_REPLACE=gloo") == 1, run.stderr
