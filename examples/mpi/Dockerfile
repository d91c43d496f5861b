# This is an ordinary Open MPI image, with nothing of softefa in it. Its containers share one ssh key, so that mpirun
# can reach them all. Do not use that key outside this example.
ARG BASE=debian:13
FROM $BASE
RUN [ -x /usr/bin/mpicc ] && [ -x /usr/sbin/sshd ] || { apt-get update && apt-get install -y --no-install-recommends \
    gcc libc6-dev libopenmpi-dev openmpi-bin openssh-client openssh-server; }
COPY allreduce.c /src/
RUN mpicc -o /usr/local/bin/allreduce /src/allreduce.c && useradd -m -p '*' mpi
USER mpi
WORKDIR /home/mpi
RUN mkdir .ssh && ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519 && cp .ssh/id_ed25519.pub .ssh/authorized_keys \
    && printf 'Port 2222\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel error\n' > .ssh/config
CMD ["/usr/sbin/sshd", "-D", "-e", "-f", "/dev/null", "-p", "2222", "-h", "/home/mpi/.ssh/id_ed25519", "-o", "PidFile=none"]
