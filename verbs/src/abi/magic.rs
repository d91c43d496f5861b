//! The types of file systems, from `linux/magic.h`.

super::constants! {
    pub const SOCKFS_MAGIC: i64 = 0x534f_434b;
    pub const DMA_BUF_MAGIC: i64 = 0x444d_4142;
}
