// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Makes the BAR of each ivshmem device a GPU's memory, as /dev/softefa_gpuN.
 * read() and write() copy, as cudaMemcpy would, and an ioctl exports all of it as a dma-buf.
 * There is no mmap(), because the CPU may not touch GPU memory.
 */
#include <linux/dma-buf.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/pci.h>

/* These two are from QEMU's specification of ivshmem. */
#define IVSHMEM_DEVICE_ID 0x1110
#define MEMORY_BAR 2

#define EXPORT_DMA_BUF _IO(0xef, 0)

struct gpu {
	struct miscdevice node;
	struct pci_dev *pci;
	void *memory;
};

static struct gpu *gpu_of(struct file *file)
{
	return container_of(file->private_data, struct gpu, node);
}

static size_t size_of(const struct gpu *gpu)
{
	return pci_resource_len(gpu->pci, MEMORY_BAR);
}

/* The card gets the BAR's own bus address, so its DMA goes from peer to peer. */
static struct sg_table *map(struct dma_buf_attachment *card, enum dma_data_direction direction)
{
	const struct gpu *gpu = card->dmabuf->priv;
	struct sg_table *table = kzalloc(sizeof(*table), GFP_KERNEL);

	if (!table || sg_alloc_table(table, 1, GFP_KERNEL)) {
		kfree(table);
		return ERR_PTR(-ENOMEM);
	}
	sg_dma_len(table->sgl) = size_of(gpu);
	sg_dma_address(table->sgl) = dma_map_resource(card->dev, pci_resource_start(gpu->pci, MEMORY_BAR),
						      size_of(gpu), direction, 0);
	if (dma_mapping_error(card->dev, sg_dma_address(table->sgl))) {
		sg_free_table(table);
		kfree(table);
		return ERR_PTR(-EIO);
	}
	return table;
}

static void unmap(struct dma_buf_attachment *card, struct sg_table *table, enum dma_data_direction direction)
{
	dma_unmap_resource(card->dev, sg_dma_address(table->sgl), card->dmabuf->size, direction, 0);
	sg_free_table(table);
	kfree(table);
}

static void release(struct dma_buf *buffer)
{
}

static const struct dma_buf_ops buffer_operations = {
	.map_dma_buf = map, .unmap_dma_buf = unmap, .release = release,
};

static long control(struct file *file, unsigned int command, unsigned long argument)
{
	DEFINE_DMA_BUF_EXPORT_INFO(export);
	struct dma_buf *buffer;
	int fd;

	if (command != EXPORT_DMA_BUF)
		return -ENOTTY;
	export.ops = &buffer_operations;
	export.priv = gpu_of(file);
	export.size = size_of(gpu_of(file));
	export.flags = O_RDWR;
	buffer = dma_buf_export(&export);
	if (IS_ERR(buffer))
		return PTR_ERR(buffer);
	fd = dma_buf_fd(buffer, O_CLOEXEC);
	if (fd < 0)
		dma_buf_put(buffer);
	return fd;
}

static ssize_t copy_out(struct file *file, char __user *to, size_t length, loff_t *offset)
{
	return simple_read_from_buffer(to, length, offset, gpu_of(file)->memory, size_of(gpu_of(file)));
}

static ssize_t copy_in(struct file *file, const char __user *from, size_t length, loff_t *offset)
{
	return simple_write_to_buffer(gpu_of(file)->memory, size_of(gpu_of(file)), offset, from, length);
}

static loff_t seek(struct file *file, loff_t offset, int whence)
{
	return fixed_size_llseek(file, offset, whence, size_of(gpu_of(file)));
}

static const struct file_operations node_operations = {
	.owner = THIS_MODULE, .read = copy_out, .write = copy_in, .llseek = seek, .unlocked_ioctl = control,
};

static int probe(struct pci_dev *pci, const struct pci_device_id *id)
{
	static int count;
	struct gpu *gpu = devm_kzalloc(&pci->dev, sizeof(*gpu), GFP_KERNEL);

	if (!gpu || pcim_enable_device(pci))
		return -ENODEV;
	gpu->pci = pci;
	gpu->memory = devm_memremap(&pci->dev, pci_resource_start(pci, MEMORY_BAR), size_of(gpu),
				    MEMREMAP_WB);
	if (IS_ERR(gpu->memory))
		return PTR_ERR(gpu->memory);
	gpu->node.name = devm_kasprintf(&pci->dev, GFP_KERNEL, "softefa_gpu%d", count++);
	gpu->node.minor = MISC_DYNAMIC_MINOR;
	gpu->node.fops = &node_operations;
	gpu->node.mode = 0666;
	return gpu->node.name ? misc_register(&gpu->node) : -ENOMEM;
}

static const struct pci_device_id ivshmem[] = {
	{ PCI_DEVICE(PCI_VENDOR_ID_REDHAT_QUMRANET, IVSHMEM_DEVICE_ID) },
	{},
};

/* The driver cannot be unbound or unloaded, so an exported buffer never outlives its device. */
static struct pci_driver driver = {
	.name = KBUILD_MODNAME, .id_table = ivshmem, .probe = probe, .driver.suppress_bind_attrs = true,
};

static int __init start(void)
{
	return pci_register_driver(&driver);
}

module_init(start);
MODULE_DESCRIPTION("GPU memory for softefa's guests");
MODULE_INFO(import_ns, "DMA_BUF");
MODULE_LICENSE("Dual MIT/GPL");
