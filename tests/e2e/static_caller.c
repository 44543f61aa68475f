// A server for restores/test_separate_copies.py, linked statically: static-caller INNER_PORT
//
// At each request it connects to each of its own listeners, and renames a file out of its temporary folder. It answers
// "done", or names the step that has failed.

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/un.h>
#include <unistd.h>

struct Listener {
  union {
    struct sockaddr any;
    struct sockaddr_in inet;
    struct sockaddr_un local;
  } address;
  int fd;
};

static struct Listener listen_at(struct Listener listener) {
  listener.fd = socket(listener.address.any.sa_family, SOCK_STREAM, 0);
  if (bind(listener.fd, &listener.address.any, sizeof(struct sockaddr_un)) != 0 || listen(listener.fd, 16) != 0)
    exit(1);
  return listener;
}

static struct Listener listen_at_port(const char* port) {
  return listen_at((struct Listener){.address.inet = {AF_INET, htons(atoi(port)), {htonl(INADDR_LOOPBACK)}}});
}

static int reaches(const struct Listener* listener) {
  const int fd = socket(listener->address.any.sa_family, SOCK_STREAM, 0);
  struct pollfd called = {listener->fd, POLLIN, 0};
  const int reached = connect(fd, &listener->address.any, sizeof(struct sockaddr_un)) == 0 &&
                      poll(&called, 1, 30000) == 1 && close(accept(listener->fd, NULL, NULL)) == 0;
  close(fd);
  return reached;
}

int main(int count, char** arguments) {
  char folder[] = "/tmp/caller-0XXXXXX";
  if (count != 2 || mkdtemp(folder) == NULL) return 1;
  char draft[64];
  snprintf(draft, sizeof draft, "%s/draft", folder);
  const struct Listener port = listen_at_port(arguments[1]);
  const struct Listener path = listen_at((struct Listener){.address.local = {AF_UNIX, "tmp/inner"}});
  const struct Listener door = listen_at_port(getenv("PORT"));
  while (1) {
    const int client = accept(door.fd, NULL, NULL);
    char request[4096];
    if (read(client, request, sizeof request) > 0) {
      const char* result = "done";
      if (!reaches(&port)) result = "port";
      if (!reaches(&path)) result = "path";
      if (close(creat(draft, 0600)) != 0 || rename(draft, "data/output") != 0) result = "rename";
      dprintf(client, "HTTP/1.0 200 OK\r\n\r\n\"%s\"", result);
    }
    close(client);
  }
}
