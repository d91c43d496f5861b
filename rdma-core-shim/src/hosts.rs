//! Gives each node a host name that resolves. libc does the work, on the address in dotted form.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::net::Ipv4Addr;

use libc::{addrinfo, hostent, size_t, sockaddr, socklen_t};
use rustix::io::Errno;
use softefa_os::sync::locked;
use softefa_verbs::discovery::hostname::NodeIdentity;

use crate::interpose::{fail, ffi_guard};

type Text = *const c_char;

fn with_host<T>(work: impl FnOnce(NodeIdentity) -> Option<T>) -> Option<T> {
    ffi_guard(|| work(NodeIdentity::current()?))?
}

/// Says whether it fitted.
unsafe fn copy_out(text: &CStr, into: *mut c_char, room: usize) -> bool {
    let fits = text.count_bytes() < room;
    // SAFETY: the program has that much room there.
    fits.then(|| unsafe { into.copy_from(text.as_ptr(), text.count_bytes() + 1) }).is_some()
}

unsafe fn address_of(name: Text) -> Option<CString> {
    // SAFETY: the program passed a C string.
    (!name.is_null()).then(|| with_host(|host| host.address_of(unsafe { CStr::from_ptr(name) })))?
}

unsafe fn name_at(address: *const c_void, family: c_int) -> Option<CString> {
    // SAFETY: an address of this family has four bytes.
    let octets = (family == libc::AF_INET).then(|| unsafe { *address.cast::<[u8; 4]>() })?;
    with_host(|host| host.name_at(Ipv4Addr::from(octets)))
}

/// Calls `look_up` with what libc should resolve, and puts the node's name in the entry that it gives.
unsafe fn entry_of(name: Text, look_up: impl FnOnce(Text) -> *mut hostent) -> *mut hostent {
    // SAFETY: `name` is a C string, and an entry is ours to change. Its name must outlive the call.
    unsafe {
        let Some(address) = address_of(name) else { return look_up(name) };
        let entry = look_up(address.as_ptr());
        if let Some(entry) = entry.as_mut() {
            entry.h_name = lasting(CStr::from_ptr(name));
        }
        entry
    }
}

fn lasting(name: &CStr) -> *mut c_char {
    static NAMES: std::sync::Mutex<Vec<CString>> = std::sync::Mutex::new(Vec::new());
    let mut names = locked(&NAMES);
    if !names.iter().any(|known| **known == *name) {
        names.push(name.into());
    }
    names
        .iter()
        .find(|known| ***known == *name)
        .map_or(std::ptr::null_mut(), |known| known.as_ptr().cast_mut())
}

interpose! {
    // The last argument is that of the checking variant.
    fn [gethostname, __gethostname_chk](into: *mut c_char, room: size_t, real_room: size_t) -> c_int, next {
        match with_host(|host| Some(host.name())) {
            Some(name) if copy_out(&name, into, room) => 0,
            Some(_) => fail(Errno::NAMETOOLONG),
            None => next(into, room, real_room),
        }
    }

    fn [uname](names: *mut libc::utsname) -> c_int, next {
        let result = next(names);
        if result == 0 && let Some(name) = with_host(|host| Some(host.name())) {
            copy_out(&name, (*names).nodename.as_mut_ptr(), (*names).nodename.len());
        }
        result
    }

    fn [getaddrinfo](name: Text, service: Text, hints: *const addrinfo, found: *mut *mut addrinfo) -> c_int, next {
        let Some(address) = address_of(name) else { return next(name, service, hints, found) };
        // AI_ADDRCONFIG would refuse IPv4 on a machine that has only loopback.
        let mut hints = hints.as_ref().copied().unwrap_or(std::mem::zeroed());
        hints.ai_flags &= !libc::AI_ADDRCONFIG;
        let is_numeric_only = hints.ai_flags & libc::AI_NUMERICHOST != 0;
        let result = next(if is_numeric_only { name } else { address.as_ptr() }, service, &hints, found);
        if result == 0 && !(**found).ai_canonname.is_null() {
            libc::free(std::mem::replace(&mut (**found).ai_canonname, libc::strdup(name)).cast());
        }
        result
    }

    fn [getnameinfo](address: *const sockaddr, length: socklen_t, name: *mut c_char, room: socklen_t, service: *mut c_char, service_room: socklen_t, flags: c_int) -> c_int, next {
        let wants_name = !name.is_null() && !address.is_null() && flags & libc::NI_NUMERICHOST == 0 && length as usize >= size_of::<libc::sockaddr_in>();
        match wants_name.then(|| name_at(address.byte_add(4).cast(), (*address).sa_family.into())).flatten() {
            Some(node) if !copy_out(&node, name, room as usize) => libc::EAI_OVERFLOW,
            Some(_) if service.is_null() || service_room == 0 => 0,
            Some(_) => next(address, length, std::ptr::null_mut(), 0, service, service_room, flags & !libc::NI_NAMEREQD),
            None => next(address, length, name, room, service, service_room, flags),
        }
    }

    fn [gethostbyname, gethostbyname2](name: Text, family: c_int) -> *mut hostent, next {
        entry_of(name, |name| next(name, family))
    }

    fn [gethostbyname_r](name: Text, entry: *mut hostent, buffer: *mut c_char, room: size_t, found: *mut *mut hostent, error: *mut c_int) -> c_int, next {
        let mut result = 0;
        entry_of(name, |name| {
            result = next(name, entry, buffer, room, found, error);
            *found
        });
        result
    }

    fn [gethostbyaddr_r](address: *const c_void, length: socklen_t, family: c_int, entry: *mut hostent, buffer: *mut c_char, room: size_t, found: *mut *mut hostent, error: *mut c_int) -> c_int, next {
        match name_at(address, family) {
            Some(name) => gethostbyname_r(name.as_ptr(), entry, buffer, room, found, error),
            None => next(address, length, family, entry, buffer, room, found, error),
        }
    }

    fn [gethostbyaddr](address: *const c_void, length: socklen_t, family: c_int) -> *mut hostent, next {
        name_at(address, family).map_or_else(|| next(address, length, family), |name| gethostbyname(name.as_ptr(), family))
    }
}
