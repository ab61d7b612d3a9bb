//! Gives the library NCCL's name.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl.so.2");
    // Its threads outlive a `dlclose`, so their code must too.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
