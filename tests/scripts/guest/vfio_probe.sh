#!/bin/sh
# In a guest, this takes the card from efa.ko, gives it to VFIO and runs the probe on it.
set -eu

modprobe -r efa
modprobe -a vfio_iommu_type1 vfio-pci
echo 1d0f efa2 >/sys/bus/pci/drivers/vfio-pci/new_id
efa-probe 0000:01:00.0
