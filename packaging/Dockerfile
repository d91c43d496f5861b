# The hub as an image. Build it beside the binary, in an unpacked tarball:
#
#   docker build -t softefa -f share/doc/softefa/Dockerfile bin
ARG BASE=debian:13-slim
FROM $BASE
COPY softefa /usr/local/bin/
# A new volume takes this owner. The containers that mount it may join.
RUN install -d -o 65534 -g 65534 /softefa
USER 65534:65534
ENV SOFTEFA_FABRIC=/softefa
HEALTHCHECK --interval=1s --start-period=30s CMD ["softefa", "status"]
ENTRYPOINT ["softefa"]
CMD ["serve"]
