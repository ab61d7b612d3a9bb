//! `Communicator::from_env` under the real launchers, on hosts made of namespaces.

use std::process::{Child, Stdio};

use ringfold::{Communicator, Launch};

use crate::rig::*;

const TOKEN: (&str, &str) = ("RINGFOLD_TOKEN", "4d1f0c6a9be2478f90a3d57c1e68b2f4");

/// The program that the launchers start. It joins twice, as a job with two communicators does.
pub fn launched() {
    let mut comms = [(); 2].map(|()| Communicator::from_env().unwrap());
    comms
        .iter_mut()
        .for_each(|comm| Call::sum(100_000).make(comm).unwrap());
    let comm = &comms[0];
    let local = Launch::from_env().unwrap().unwrap().local_rank;
    println!(
        "<rank {} of {} is {local} on host {}>",
        comm.rank(),
        comm.size(),
        comm.members()[comm.rank()].host
    );
}

/// Starts a command with this program as its last word.
fn start(host: &Host, words: &str, variables: &[(&str, &str)]) -> Child {
    let mut wrapper = host.entrance();
    wrapper.extend(["timeout", "--kill-after=5", "100"]);
    wrapper.extend(words.split_whitespace());
    let mut command = Subprocess::command(&wrapper, "launched");
    command
        .envs(variables.iter().copied())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command.spawn().unwrap()
}

/// In one of two pods, the launcher's four ranks could be a job of their own or part of a larger one.
#[track_caller]
fn assert_refuses_a_larger_pod(host: &Host, words: &str, variables: &[(&str, &str)], theirs: &str) {
    let variables = [variables, &[("RANK", "0"), ("WORLD_SIZE", "2")]].concat();
    let output = start(host, words, &variables).wait_with_output().unwrap();
    assert!(!output.status.success(), "{output:#?}");
    let printed = String::from_utf8_lossy(&output.stderr);
    assert_says(printed, &["RANK=0 and WORLD_SIZE=2", theirs]);
}

/// Runs commands side by side. Four ranks must report from `hosts` hosts.
#[track_caller]
fn assert_launches(commands: &[(&Host, String)], variables: &[(&str, &str)], hosts: usize) {
    let start = |(host, words): &(&Host, String)| start(host, words, variables);
    let children: Vec<_> = commands.iter().map(start).collect();
    let outputs: Vec<_> = children
        .into_iter()
        .map(|child| child.wait_with_output().unwrap())
        .collect();
    assert!(
        outputs.iter().all(|output| output.status.success()),
        "{outputs:#?}"
    );
    let printed: String = outputs
        .iter()
        .map(|output| String::from_utf8_lossy(&output.stdout))
        .collect();
    for rank in 0..4 {
        let each = 4 / hosts;
        assert_says(
            &printed,
            &[&format!(
                "<rank {rank} of 4 is {} on host {}>",
                rank % each,
                rank / each
            )],
        );
    }
}

/// Two hosts that know each other's names, with a `/var/tmp` each. There, `/var/tmp/rsh HOST COMMAND`
/// stands in for ssh: it runs the command on the second, with a login's bare environment.
fn cluster() -> Network {
    let network = Network::new();
    for host in &network.0 {
        host.replace(
            "/etc/hosts",
            "127.0.0.1 localhost\n10.9.0.1 node1\n10.9.0.2 node2",
        );
        host.run("mount -t tmpfs none /var/tmp");
    }
    let rsh = format!(
        "while [ \"${{1#-}}\" != \"$1\" ]; do shift; done; shift; exec {} env -i PATH=\"$PATH\" sh -c \"$*\"",
        network.0[1].entrance().join(" ")
    );
    for host in &network.0 {
        host.run(&format!(
            "printf '#!/bin/sh\\n%s\\n' '{rsh}' >/var/tmp/rsh; chmod +x /var/tmp/rsh"
        ));
    }
    network
}

#[test]
#[ignore = "needs torchrun and namespaces"]
fn torchrun() {
    let Network([first, second]) = &cluster();
    assert_launches(
        &[(
            first,
            "torchrun --standalone --nproc-per-node 4 --no-python".into(),
        )],
        &[],
        1,
    );
    let node = |rank| {
        format!(
            "torchrun --nnodes 2 --node-rank {rank} --master-addr node1 --nproc-per-node 2 --no-python"
        )
    };
    assert_launches(&[(first, node(0)), (second, node(1))], &[TOKEN], 2);
}

/// What a pod exports to everything that runs in it.
const POD: [(&str, &str); 2] = [("RANK", "0"), ("WORLD_SIZE", "1")];

const ACROSS_HOSTS: [(&str, &str); 2] = [TOKEN, ("RINGFOLD_ADDRESS", "node1:29600")];

#[test]
#[ignore = "needs Open MPI and namespaces"]
fn open_mpi() {
    let Network([first, _]) = &cluster();
    let mpirun = "env TMPDIR=/var/tmp mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -n 4";
    for variables in [&[][..], &POD] {
        assert_launches(&[(first, mpirun.into())], variables, 1);
    }
    assert_refuses_a_larger_pod(first, mpirun, &[], "OMPI_COMM_WORLD_SIZE=4");
    let spread = "--mca plm_rsh_agent /var/tmp/rsh -H node1:2,node2:2 -x TEST_ROLE -x RINGFOLD_TOKEN -x RINGFOLD_ADDRESS";
    assert_launches(&[(first, format!("{mpirun} {spread}"))], &ACROSS_HOSTS, 2);
}

#[test]
#[ignore = "needs MPICH and namespaces"]
fn mpich() {
    let Network([first, _]) = &cluster();
    for variables in [&[][..], &POD] {
        assert_launches(&[(first, "mpirun.mpich -n 4".into())], variables, 1);
    }
    let spread =
        "mpirun.mpich -launcher rsh -launcher-exec /var/tmp/rsh -hosts node1:2,node2:2 -n 4";
    assert_launches(&[(first, spread.into())], &ACROSS_HOSTS, 2);
}

/// A cluster that trusts everyone, which is safe because nothing else can reach it.
const SLURM_CONF: &str = "ClusterName=test
SlurmctldHost=node1
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation=/var/tmp/state
SlurmdSpoolDir=/var/tmp/spool
SlurmctldPidFile=/var/tmp/slurmctld.pid
SlurmdPidFile=/var/tmp/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SlurmdParameters=config_overrides
NodeName=node[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP";

#[test]
#[ignore = "needs Slurm, root and namespaces"]
fn slurm() {
    let Network([first, second]) = &cluster();
    let conf = ("SLURM_CONF", "/var/tmp/slurm.conf");
    // The daemons are children of the hosts, and end with them.
    for (host, daemons) in [(first, "slurmctld slurmd"), (second, "slurmd")] {
        host.run(&format!(
            "export {0}={1}; echo '{SLURM_CONF}' >{1}; mkdir /var/tmp/state /var/tmp/spool
             for daemon in {daemons}; do $daemon -D >/var/tmp/$daemon.log 2>&1 & done",
            conf.0, conf.1
        ));
    }
    for options in ["--nodes 1", "--nodes 1 --mpi=pmi2"] {
        assert_launches(&[(first, format!("srun --ntasks 4 {options}"))], &[conf], 1);
    }
    let in_pod = [conf, POD[0], POD[1]];
    let srun = "srun --ntasks 4 --nodes 1";
    assert_launches(&[(first, srun.into())], &in_pod, 1);
    assert_refuses_a_larger_pod(first, srun, &[conf], "SLURM_STEP_NUM_TASKS=4");
    assert_launches(
        &[(first, "srun --nodes 2 --ntasks-per-node 2".into())],
        &[&in_pod[..], &[TOKEN]].concat(),
        2,
    );
}
