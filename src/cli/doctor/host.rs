//! The checks that one process can make of its host. They call what joining calls.

use super::finding::Finding;
use ringfold::Config;
use ringfold::raw::host;

/// The settings, or the defaults if they are bad, and all findings.
pub fn examine() -> (Config, Vec<Finding>) {
    let (config, settings) = match ringfold::log::from_env().and_then(|()| Config::from_env()) {
        Ok(config) => (config, Finding::good("settings", variables_set())),
        Err(error) => (
            Config::default(),
            Finding::problem("settings", error, "correct or unset the variable"),
        ),
    };
    let mut findings = vec![
        settings,
        processor(),
        shared_memory(&config),
        interfaces(&config),
    ];
    #[cfg(feature = "cuda")]
    findings.extend(super::gpu::examine(&config));
    #[cfg(not(feature = "cuda"))]
    findings.push(Finding::note(
        "GPUs",
        "this build has no CUDA",
        "to use GPUs, build with the cuda feature",
    ));
    (config, findings)
}

/// Their names only: one of them is a secret.
fn variables_set() -> String {
    let names = Config::NAMES.iter().map(|name| format!("RINGFOLD_{name}"));
    let set = Vec::from_iter(names.filter(|name| std::env::var_os(name).is_some()));
    if set.is_empty() {
        "all default".into()
    } else {
        format!("{} set", set.join(", "))
    }
}

fn processor() -> Finding {
    let sets = host::instruction_sets();
    let allowed = host::allowed_cpus();
    // The standard library reads the control group's quota.
    let usable = std::thread::available_parallelism().map_or(allowed, usize::from);
    let fact = format!(
        "{}, {usable} usable; reductions use {} instructions",
        std::env::consts::ARCH,
        sets[0]
    );
    if usable < allowed {
        let fact =
            format!("{fact}; a CPU quota allows fewer than the {allowed} that it may run on");
        let remedy =
            "run no more ranks than the quota has CPUs, or raise the container's CPU limit";
        Finding::note("CPU", fact, remedy)
    } else if sets.len() == 1 {
        let remedy =
            "reductions are faster with AVX2 or NEON; a virtual machine may be hiding them";
        Finding::note("CPU", fact, remedy)
    } else {
        Finding::good("CPU", fact)
    }
}

fn shared_memory(config: &Config) -> Finding {
    const TOPIC: &str = "shared memory";
    if !config.shared_memory {
        return Finding::note(
            TOPIC,
            "turned off, so ranks on this host use TCP",
            "unset RINGFOLD_SHM_DISABLE",
        );
    }
    match host::try_shared_memory() {
        Ok(()) => Finding::good(TOPIC, "a segment can be made, passed on and attached"),
        Err(error) => Finding::problem(
            TOPIC,
            format!("{error}, so ranks on this host use TCP"),
            "let the sandbox make anonymous shared memory and pass descriptors over local sockets",
        ),
    }
}

fn interfaces(config: &Config) -> Finding {
    const TOPIC: &str = "interfaces";
    let addresses = match host::advertised_addresses(config) {
        Ok(addresses) => addresses,
        Err(error) => {
            let remedy = "make RINGFOLD_SOCKET_IFNAME and RINGFOLD_SOCKET_FAMILY fit one of them, or unset both";
            return Finding::problem(TOPIC, error, remedy);
        }
    };
    let all = if_addrs::get_if_addrs().unwrap_or_default();
    let named =
        addresses.iter().map(
            |&ip| match all.iter().find(|interface| interface.ip() == ip) {
                Some(interface) => {
                    format!(
                        "{} ({ip}{})",
                        interface.name,
                        if interface.is_oper_up() {
                            ""
                        } else {
                            ", not up"
                        }
                    )
                }
                None => ip.to_string(),
            },
        );
    let listed = Vec::from_iter(named).join(", ");
    match config.advertise {
        Some(ip) => Finding::good(TOPIC, format!("{listed}, advertised as {ip}")),
        None if addresses.iter().all(|ip| ip.is_loopback()) => Finding::note(
            TOPIC,
            format!("only {listed}, so other hosts cannot reach this one"),
            "for a job on several hosts, bring an interface up and let RINGFOLD_SOCKET_IFNAME admit it",
        ),
        None => Finding::good(TOPIC, listed),
    }
}
