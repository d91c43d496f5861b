//! The loader takes a library that it has loaded for any that is wanted under the same soname.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
}
