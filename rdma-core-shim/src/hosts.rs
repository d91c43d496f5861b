//! Gives each node a host name that resolves. libc does the work, on the address in dotted form.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::net::Ipv4Addr;
use std::ptr::null_mut;
use std::sync::Mutex;

use libc::{addrinfo, hostent, size_t, sockaddr, sockaddr_in, socklen_t};
use rustix::io::Errno;
use softefa_os::sync::locked;
use softefa_verbs::discovery::hostname::NodeIdentity;

use crate::ffi::{fail, ffi_guard};

type Text = *const c_char;

fn with_identity<T>(work: impl FnOnce(NodeIdentity) -> Option<T>) -> Option<T> {
    if NodeIdentity::is_in_use() { ffi_guard(|| work(NodeIdentity::current()?)) } else { None }
}

fn own_name() -> Option<CString> {
    with_identity(|identity| Some(identity.name()))
}

/// Copies `text` if it fits, and says whether it did.
///
/// # Safety
///
/// `into` has room for `room` bytes.
unsafe fn copy_out(text: &CStr, into: *mut c_char, room: usize) -> bool {
    let fits = text.count_bytes() < room;
    if fits {
        // SAFETY: the text and its NUL fit in the caller's buffer.
        unsafe { into.copy_from(text.as_ptr(), text.count_bytes() + 1) };
    }
    fits
}

/// Returns the dotted address of the node that has this name.
///
/// # Safety
///
/// `name` is null or a C string.
unsafe fn address_of(name: Text) -> Option<CString> {
    if name.is_null() {
        return None;
    }
    // SAFETY: the caller promises a C string.
    with_identity(|identity| identity.address_of(unsafe { CStr::from_ptr(name) }))
}

/// Returns the name of the node that has this address.
///
/// # Safety
///
/// `address` points to an address of that family.
unsafe fn name_at(address: *const c_void, family: c_int) -> Option<CString> {
    if family != libc::AF_INET {
        return None;
    }
    // SAFETY: an address of this family has four bytes.
    let address = Ipv4Addr::from(unsafe { *address.cast::<[u8; 4]>() });
    with_identity(|identity| identity.name_at(address))
}

/// Calls `look_up` with what libc should resolve, and puts the node's name in the entry that it gives.
///
/// # Safety
///
/// `name` is null or a C string, and `look_up` returns null or a writable entry.
unsafe fn entry_of(name: Text, look_up: impl FnOnce(Text) -> *mut hostent) -> *mut hostent {
    // SAFETY: the caller promises a C string.
    let Some(address) = (unsafe { address_of(name) }) else { return look_up(name) };
    let entry = look_up(address.as_ptr());
    if !entry.is_null() {
        // SAFETY: the entry is writable, and a name that has an address is not null.
        unsafe { (*entry).h_name = intern(CStr::from_ptr(name)) };
    }
    entry
}

/// Returns a copy that is never freed, because an entry's name must outlive the call.
fn intern(name: &CStr) -> *mut c_char {
    static NAMES: Mutex<Vec<CString>> = Mutex::new(Vec::new());
    let mut names = locked(&NAMES);
    let index = names.iter().position(|known| **known == *name).unwrap_or_else(|| {
        names.push(name.into());
        names.len() - 1
    });
    names[index].as_ptr().cast_mut()
}

interpose!(
    /// The last argument belongs to the variant that `_FORTIFY_SOURCE` calls.
    #[aliases(__gethostname_chk)]
    unsafe fn gethostname(next: _, into: *mut c_char, room: size_t, real_room: size_t) -> c_int {
        // SAFETY: the arguments are the caller's own.
        let Some(name) = own_name() else { return unsafe { next(into, room, real_room) } };
        // SAFETY: the caller's buffer has that much room.
        if unsafe { copy_out(&name, into, room) } { 0 } else { fail(Errno::NAMETOOLONG) }
    }

    unsafe fn uname(next: _, names: *mut libc::utsname) -> c_int {
        // SAFETY: the argument is the caller's own.
        let result = unsafe { next(names) };
        if result == 0
            && let Some(name) = own_name()
        {
            // SAFETY: the call has succeeded, so the structure is writable.
            unsafe { copy_out(&name, (*names).nodename.as_mut_ptr(), (*names).nodename.len()) };
        }
        result
    }

    #[fails_with(libc::EAI_SYSTEM)]
    unsafe fn getaddrinfo(
        next: _,
        name: Text,
        service: Text,
        hints: *const addrinfo,
        found: *mut *mut addrinfo,
    ) -> c_int {
        // SAFETY: the name is null or a C string.
        let Some(address) = (unsafe { address_of(name) }) else {
            // SAFETY: the arguments are the caller's own.
            return unsafe { next(name, service, hints, found) };
        };
        // SAFETY: the hints are null or valid, and all zeros asks for nothing.
        let mut hints = unsafe { hints.as_ref().copied().unwrap_or(std::mem::zeroed()) };
        // AI_ADDRCONFIG would refuse IPv4 on a machine that has only loopback.
        hints.ai_flags &= !libc::AI_ADDRCONFIG;
        let wanted = if hints.ai_flags & libc::AI_NUMERICHOST == 0 { address.as_ptr() } else { name };
        // SAFETY: the name and the hints are valid, and the other arguments are the caller's own.
        let result = unsafe { next(wanted, service, &hints, found) };
        if result != 0 {
            return result;
        }
        // SAFETY: the call has succeeded, so the list has an entry.
        let canonical = unsafe { &mut (**found).ai_canonname };
        if !canonical.is_null() {
            // SAFETY: libc took the old name from `malloc`, and `freeaddrinfo` will free the new one.
            unsafe { libc::free(std::mem::replace(canonical, libc::strdup(name)).cast()) };
        }
        0
    }

    #[fails_with(libc::EAI_SYSTEM)]
    unsafe fn getnameinfo(
        next: _,
        address: *const sockaddr,
        length: socklen_t,
        name: *mut c_char,
        room: socklen_t,
        service: *mut c_char,
        service_room: socklen_t,
        flags: c_int,
    ) -> c_int {
        // SAFETY: the arguments are the caller's own.
        let forward = || unsafe { next(address, length, name, room, service, service_room, flags) };
        let wants_name = !name.is_null() && flags & libc::NI_NUMERICHOST == 0;
        if !wants_name || address.is_null() || (length as usize) < size_of::<sockaddr_in>() {
            return forward();
        }
        // SAFETY: the address is at least this long.
        let inet = unsafe { address.cast::<sockaddr_in>().read_unaligned() };
        // SAFETY: `name_at` reads the field only if the family is IPv4.
        let node = unsafe { name_at((&raw const inet.sin_addr).cast(), inet.sin_family.into()) };
        let Some(node) = node else { return forward() };
        // SAFETY: the caller's buffer has that much room.
        if !unsafe { copy_out(&node, name, room as usize) } {
            return libc::EAI_OVERFLOW;
        }
        if service.is_null() || service_room == 0 {
            return 0;
        }
        // SAFETY: the arguments are the caller's own, less the name.
        unsafe { next(address, length, null_mut(), 0, service, service_room, flags & !libc::NI_NAMEREQD) }
    }

    #[aliases(gethostbyname2)]
    unsafe fn gethostbyname(next: _, name: Text, family: c_int) -> *mut hostent {
        // SAFETY: either name is a C string, and libc's entry is writable.
        unsafe { entry_of(name, |name| next(name, family)) }
    }

    #[fails_with(libc::ENOSYS)]
    unsafe fn gethostbyname_r(
        next: _,
        name: Text,
        entry: *mut hostent,
        buffer: *mut c_char,
        room: size_t,
        found: *mut *mut hostent,
        error: *mut c_int,
    ) -> c_int {
        let mut result = 0;
        // SAFETY: the arguments are the caller's own, except that the name may be another C string.
        let look_up = |name| unsafe {
            // A missing `next` leaves this as it is.
            *found = null_mut();
            result = next(name, entry, buffer, room, found, error);
            *found
        };
        // SAFETY: the name is a C string, and what is found is the caller's own entry.
        unsafe { entry_of(name, look_up) };
        result
    }

    #[fails_with(libc::ENOSYS)]
    unsafe fn gethostbyaddr_r(
        next: _,
        address: *const c_void,
        length: socklen_t,
        family: c_int,
        entry: *mut hostent,
        buffer: *mut c_char,
        room: size_t,
        found: *mut *mut hostent,
        error: *mut c_int,
    ) -> c_int {
        // SAFETY: the caller passes an address of that family.
        match unsafe { name_at(address, family) } {
            // SAFETY: the name is a C string, and the other arguments are the caller's own.
            Some(name) => unsafe { gethostbyname_r(name.as_ptr(), entry, buffer, room, found, error) },
            // SAFETY: the arguments are the caller's own.
            None => unsafe { next(address, length, family, entry, buffer, room, found, error) },
        }
    }

    unsafe fn gethostbyaddr(
        next: _,
        address: *const c_void,
        length: socklen_t,
        family: c_int,
    ) -> *mut hostent {
        // SAFETY: the caller passes an address of that family.
        match unsafe { name_at(address, family) } {
            // SAFETY: the name is a C string.
            Some(name) => unsafe { gethostbyname(name.as_ptr(), family) },
            // SAFETY: the arguments are the caller's own.
            None => unsafe { next(address, length, family) },
        }
    }
);
