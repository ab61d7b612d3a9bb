//! The driver, NVRTC, each GPU, and peer access.

use super::Finding;
use crate::cuda::{self, DeviceInfo, Installation};
use crate::cudarc::driver::CudaContext;
use crate::{Communicator, Config, PreMulSum, UniqueId};

pub fn examine(config: &Config) -> Vec<Finding> {
    let Installation {
        driver,
        nvrtc,
        devices,
    } = cuda::describe();
    let mut findings = vec![match driver {
        Ok((major, minor)) => Finding::good("driver", format!("CUDA {major}.{minor}")),
        Err(ref error @ crate::Error::Cuda(ref cause))
            if cause.kind() == crate::error::CudaErrorKind::NoGpu =>
        {
            explained(Finding::note, "driver", error, SEE_GPUS)
        }
        Err(error) => explained(
            Finding::problem,
            "driver",
            &error,
            "see whether nvidia-smi works; if not, reinstall the driver",
        ),
    }];
    findings.push(match &nvrtc {
        Ok(((major, minor), path)) => Finding::good("NVRTC", format!("{major}.{minor} ({path})")),
        Err(error) if devices.is_empty() => {
            explained(Finding::note, "NVRTC", error, "reinstall it")
        }
        Err(error) => explained(Finding::problem, "NVRTC", error, "reinstall it"),
    });
    if devices.is_empty() {
        findings.push(Finding::good(
            "GPUs",
            "none; host buffers need no GPU, driver or NVRTC",
        ));
    }
    for (
        ordinal,
        DeviceInfo {
            name,
            architecture,
            memory,
            ..
        },
    ) in devices.iter().enumerate()
    {
        let (topic, fact) = (
            format!("GPU {ordinal}"),
            format!("{name}, sm_{architecture}, {} MiB", memory >> 20),
        );
        findings.push(match nvrtc.is_ok().then(|| run_a_kernel(ordinal)) {
            None => Finding::good(&topic, fact),
            Some(Ok(())) => Finding::good(&topic, format!("{fact}; compiled and ran a kernel")),
            Some(Err(error)) => Finding::problem(
                &topic,
                format!("{fact}: {error}"),
                "free its memory, and use an NVRTC that knows this GPU and is no newer than the driver",
            ),
        });
    }
    findings.extend((devices.len() > 1).then(|| peer_access(&devices, config)));
    findings
}

const SEE_GPUS: &str =
    "if this host has GPUs, look at CUDA_VISIBLE_DEVICES, and give a container access to them";

/// The library's errors give their own remedy, after a semicolon, where they know one.
fn explained(
    grade: fn(&str, String, &str) -> Finding,
    topic: &str,
    error: &crate::Error,
    or: &str,
) -> Finding {
    let text = error.to_string();
    let (fact, remedy) = text.split_once("; ").unwrap_or((&text, or));
    grade(topic, fact.to_owned(), remedy)
}

/// A scaled sum needs a kernel even on one rank.
fn run_a_kernel(ordinal: usize) -> Result<(), Box<dyn std::error::Error>> {
    let config = Config {
        device: Some(ordinal),
        ..Config::default()
    };
    let mut comm = Communicator::join(UniqueId::local()?, 0, 1, &config)?;
    let stream = CudaContext::new(ordinal)?.new_stream()?;
    let mut values = stream.clone_htod(&[1.0_f32, 2.0, 3.0])?;
    comm.all_reduce(&mut values, PreMulSum(0.5_f32))?;
    comm.synchronize()?;
    match stream.clone_dtoh(&values)? {
        halves if halves == [0.5, 1.0, 1.5] => Ok(()),
        wrong => Err(format!("half of [1, 2, 3] came out as {wrong:?}").into()),
    }
}

fn peer_access(devices: &[DeviceInfo], config: &Config) -> Finding {
    const TOPIC: &str = "peer access";
    let pairs = (0..devices.len()).flat_map(|a| (a + 1..devices.len()).map(move |b| (a, b)));
    let apart =
        pairs.filter(|&(a, b)| !devices[a].peers.contains(&b) || !devices[b].peers.contains(&a));
    let apart = Vec::from_iter(apart.map(|(a, b)| format!("{a} and {b}")));
    if !config.peer_access {
        Finding::note(
            TOPIC,
            "turned off, so data goes through host memory",
            "unset RINGFOLD_P2P_DISABLE",
        )
    } else if apart.is_empty() {
        Finding::good(TOPIC, "between all GPUs")
    } else {
        Finding::note(
            TOPIC,
            format!(
                "none between GPUs {}, so their data goes through host memory",
                apart.join(", ")
            ),
            "prefer GPUs that `nvidia-smi topo -p2p w` shows as connected; some models have no peer access",
        )
    }
}
