//! Numbers and names as the summary prints them.

use std::time::Duration;

use softefa_fabric::topology::NodeName;

pub fn process_name(node: &NodeName, program: &str, pid: Option<u32>, is_guest: bool) -> String {
    match pid {
        _ if is_guest => format!("guest {node}"),
        Some(pid) => format!("{node} ({program} {pid})"),
        None => format!("{node} ({program})"),
    }
}

pub fn seconds(time: Duration) -> String {
    format!("{:.1} s", time.as_secs_f64())
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn size(bytes: u64) -> String {
    match bytes.checked_ilog(1024).unwrap_or(0).min(4) {
        0 => format!("{bytes} B"),
        power => format!(
            "{:.1} {}iB",
            bytes as f64 / 1024f64.powi(power as i32),
            ["K", "M", "G", "T"][power as usize - 1]
        ),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_use_the_largest_unit_that_fits() {
        assert_eq!(
            [0, 1023, 1536, 5 << 30, 1 << 50].map(super::size),
            ["0 B", "1023 B", "1.5 KiB", "5.0 GiB", "1024.0 TiB"]
        );
    }
}
