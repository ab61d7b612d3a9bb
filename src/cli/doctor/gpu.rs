//! The driver, NVRTC, each GPU, and peer access.

use super::finding::Finding;
use ringfold::cuda::{self, DeviceInfo, Installation};
use ringfold::cudarc::driver::CudaContext;
use ringfold::error::CudaErrorKind;
use ringfold::{Communicator, Config, Error, PreMulSum, UniqueId};

pub fn examine(config: &Config) -> Vec<Finding> {
    let Installation {
        driver,
        nvrtc,
        devices,
        ..
    } = cuda::describe();
    let mut findings = vec![match driver {
        Ok((major, minor)) => Finding::good("driver", format!("CUDA {major}.{minor}")),
        Err(Error::Cuda(error)) if error.kind() == CudaErrorKind::NoGpu => {
            let remedy = "if this host has GPUs, look at CUDA_VISIBLE_DEVICES, and give a container access to them";
            Finding::note("driver", error, remedy)
        }
        Err(error) => {
            let remedy = "see whether nvidia-smi works; if not, reinstall the driver";
            Finding::problem("driver", error, remedy)
        }
    }];
    findings.push(match &nvrtc {
        Ok(((major, minor), path)) => Finding::good("NVRTC", format!("{major}.{minor} ({path})")),
        Err(error) if devices.is_empty() => {
            Finding::note("NVRTC", error, "only GPU buffers need it")
        }
        Err(error) => Finding::problem(
            "NVRTC",
            error,
            "install it, as no GPU can be used without it",
        ),
    });
    if devices.is_empty() {
        findings.push(Finding::good(
            "GPUs",
            "none; host buffers need no GPU, driver or NVRTC",
        ));
    }
    for (ordinal, device) in devices.iter().enumerate() {
        let topic = format!("GPU {ordinal}");
        let mebibytes = device.memory >> 20;
        let fact = format!(
            "{}, sm_{}, {mebibytes} MiB",
            device.name, device.architecture
        );
        findings.push(match nvrtc.is_ok().then(|| run_a_kernel(ordinal, config)) {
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

/// A scaled sum needs a kernel even on one rank.
fn run_a_kernel(ordinal: usize, settings: &Config) -> Result<(), Box<dyn std::error::Error>> {
    let mut config = settings.clone();
    config.trace = None;
    config.device = Some(ordinal);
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
