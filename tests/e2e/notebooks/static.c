// A notebook server for test_differential.py. It is linked statically, and keeps its notes' file open.

#include <arpa/inet.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(void) {
  static char library[64];
  static char notes[1024];
  const int file = open("data/notes", O_RDWR | O_APPEND);
  if (read(open("lib/library.txt", O_RDONLY), library, sizeof library - 1) < 0) return 1;
  if (read(file, notes, sizeof notes - 1) < 0) return 1;

  const struct sockaddr_in address = {AF_INET, htons(atoi(getenv("PORT"))), {htonl(INADDR_LOOPBACK)}};
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, (const struct sockaddr*)&address, sizeof address) != 0 || listen(listener, 16) != 0) return 1;
  while (1) {
    const int client = accept(listener, NULL, NULL);
    char request[4096] = "";
    char note[16] = "";
    if (read(client, request, sizeof request - 1) > 0) {
      if (sscanf(request, "GET /%15[a-z]", note) == 1 && write(file, note, strlen(note)) > 0) strcat(notes, note);
      dprintf(client, "HTTP/1.0 200 OK\r\n\r\n[\"CODE-0000\", \"%s\", \"%s\", \"%s\"]", library, getenv("SETTING"),
              notes);
    }
    close(client);
  }
}
