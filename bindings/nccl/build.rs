//! Gives the shared library NCCL's name.

fn main() {
    let link = |argument| println!("cargo::rustc-cdylib-link-arg={argument}");
    match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("windows") => {}
        Ok("macos") => link("-Wl,-install_name,@rpath/libnccl.2.dylib"),
        _ => {
            link("-Wl,-soname,libnccl.so.2");
            // The library's threads outlive a `dlclose`, so their code must stay mapped.
            link("-Wl,-z,nodelete");
        }
    }
}
